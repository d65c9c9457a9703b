"""The ISPD 2020 wafer-scale placement contest: its files, its kernels and its score."""
