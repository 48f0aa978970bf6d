"""Split arrays: one `Array` over devices that share no memory. Its ops are tensor ops and collectives on its parts."""
