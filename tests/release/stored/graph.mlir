!t = tensor<?xbf16>
func.func @square_plus(%x: !t, %out: !t) -> !t {
  %square = linalg.elemwise_binary {fun = #linalg.binary_fn<mul>} ins(%x, %x : !t, !t) outs(%out : !t) -> !t
  %y = linalg.elemwise_binary {fun = #linalg.binary_fn<add>} ins(%square, %x : !t, !t) outs(%out : !t) -> !t
  return %y : !t
}
