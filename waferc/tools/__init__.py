"""What is built on compiles: sweeps, differences, and the files that show them."""
