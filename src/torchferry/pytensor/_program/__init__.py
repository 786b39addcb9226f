"""Running a program. `runner` chooses how."""
