"""The cuda back end: NVRTC, the devices and cuBLAS. Importing this package needs no GPU."""
