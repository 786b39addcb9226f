"""Every private torch name that torchferry uses, in one module for each feature."""
