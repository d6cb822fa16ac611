"""The numeric imperative subset of LOGOS: its reader, its interpreter and its lowering."""
