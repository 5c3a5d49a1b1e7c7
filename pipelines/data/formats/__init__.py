"""One reader per annotation format. Readers only parse; `validation` checks their results."""
