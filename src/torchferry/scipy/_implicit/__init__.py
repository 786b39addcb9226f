"""What root and minimize share: a solution, differentiated by the implicit function theorem."""
