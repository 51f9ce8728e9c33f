"""Which type each tensor is stored in, how it is encoded, and the importance matrices that guide that."""
