// Softmax over the rows of a float16 matrix of any size, computed in float32.
func.func @softmax(%x: tensor<?x?xf16>) -> tensor<?x?xf16>
    attributes {hacc.entry, hacc.function_kind = #hacc.function_kind<DEVICE>} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f32
  %lowest = arith.constant 0xFF800000 : f32
  %rows = tensor.dim %x, %c0 : tensor<?x?xf16>
  %columns = tensor.dim %x, %c1 : tensor<?x?xf16>
  %row = tensor.empty(%rows) : tensor<?xf32>
  %all = tensor.empty(%rows, %columns) : tensor<?x?xf32>
  %out = tensor.empty(%rows, %columns) : tensor<?x?xf16>

  %wide = hfusion.cast ins(%x : tensor<?x?xf16>) outs(%all : tensor<?x?xf32>) -> tensor<?x?xf32>
  %lows = linalg.fill ins(%lowest : f32) outs(%row : tensor<?xf32>) -> tensor<?xf32>
  %top = linalg.reduce { arith.maximumf } ins(%wide : tensor<?x?xf32>) outs(%lows : tensor<?xf32>) dimensions = [1]
  %tops = linalg.broadcast ins(%top : tensor<?xf32>) outs(%all : tensor<?x?xf32>) dimensions = [1]
  %shifted = linalg.elemwise_binary {fun = #linalg.binary_fn<sub>} ins(%wide, %tops : tensor<?x?xf32>, tensor<?x?xf32>)
      outs(%all : tensor<?x?xf32>) -> tensor<?x?xf32>
  %exp = linalg.elemwise_unary {fun = #linalg.unary_fn<exp>} ins(%shifted : tensor<?x?xf32>)
      outs(%all : tensor<?x?xf32>) -> tensor<?x?xf32>

  %zeros = linalg.fill ins(%zero : f32) outs(%row : tensor<?xf32>) -> tensor<?xf32>
  %sum = linalg.reduce { arith.addf } ins(%exp : tensor<?x?xf32>) outs(%zeros : tensor<?xf32>) dimensions = [1]
  %sums = linalg.broadcast ins(%sum : tensor<?xf32>) outs(%all : tensor<?x?xf32>) dimensions = [1]
  %share = linalg.elemwise_binary {fun = #linalg.binary_fn<div>} ins(%exp, %sums : tensor<?x?xf32>, tensor<?x?xf32>)
      outs(%all : tensor<?x?xf32>) -> tensor<?x?xf32>
  %y = hfusion.cast ins(%share : tensor<?x?xf32>) outs(%out : tensor<?x?xf16>) -> tensor<?x?xf16>
  return %y : tensor<?x?xf16>
}
