"""Mapping onto Plasticine and SambaNova meshes."""
