"""Tests of torchferry.ray. Being a package lets the cluster end with them."""
