"""The OpenCL backend. Importing any module here needs the `opencl` extra."""
