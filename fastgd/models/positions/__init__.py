"""One model for each position of an array, cross-validated decoding, and the fused fit of one small table."""
