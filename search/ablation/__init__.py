"""An ablation is a study whose trials are fixed: one for each row and seed."""
