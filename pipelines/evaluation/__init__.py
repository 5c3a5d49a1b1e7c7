"""Detection accuracy by the COCO protocol."""
