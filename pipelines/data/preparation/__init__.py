"""Convert source datasets into validated, packed and cached datasets."""
