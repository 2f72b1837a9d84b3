"""MLIR text: `syntax` parses it, `forms` brings each op to the generic form, `reader` builds the graph."""
