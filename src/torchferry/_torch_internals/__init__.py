"""Every private torch name that torchferry uses."""
