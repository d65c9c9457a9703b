"""Size and place: one solver for the compiler and for the ISPD 2020 contest."""
