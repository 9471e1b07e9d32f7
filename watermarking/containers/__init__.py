"""File formats that store tensors. `sniffing` has the entry point and the list of CONTAINERS."""
