// RMS norm over the rows of a matrix of any size.
func.func @rms_norm(%x: tensor<?x?xf32>, %gamma: tensor<?xf32>) -> tensor<?x?xf32>
    attributes {hacc.entry, hacc.function_kind = #hacc.function_kind<DEVICE>} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f32
  %epsilon = arith.constant 1.0e-6 : f32
  %rows = tensor.dim %x, %c0 : tensor<?x?xf32>
  %columns = tensor.dim %x, %c1 : tensor<?x?xf32>
  %count = arith.index_cast %columns : index to i64
  %width = arith.sitofp %count : i64 to f32
  %row = tensor.empty(%rows) : tensor<?xf32>
  %all = tensor.empty(%rows, %columns) : tensor<?x?xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%row : tensor<?xf32>) -> tensor<?xf32>

  %squares = linalg.elemwise_binary {fun = #linalg.binary_fn<mul>} ins(%x, %x : tensor<?x?xf32>, tensor<?x?xf32>)
      outs(%all : tensor<?x?xf32>) -> tensor<?x?xf32>
  %sum = linalg.reduce { arith.addf } ins(%squares : tensor<?x?xf32>) outs(%zeros : tensor<?xf32>) dimensions = [1]
  %mean = linalg.elemwise_binary {fun = #linalg.binary_fn<div>} ins(%sum, %width : tensor<?xf32>, f32)
      outs(%row : tensor<?xf32>) -> tensor<?xf32>
  %padded = linalg.elemwise_binary {fun = #linalg.binary_fn<add>} ins(%mean, %epsilon : tensor<?xf32>, f32)
      outs(%row : tensor<?xf32>) -> tensor<?xf32>
  %rms = hfusion.elemwise_unary {fun = #hfusion.unary_fn<sqrt>} ins(%padded : tensor<?xf32>)
      outs(%row : tensor<?xf32>) -> tensor<?xf32>

  %divisors = linalg.broadcast ins(%rms : tensor<?xf32>) outs(%all : tensor<?x?xf32>) dimensions = [1]
  %normal = linalg.elemwise_binary {fun = #linalg.binary_fn<div>} ins(%x, %divisors : tensor<?x?xf32>, tensor<?x?xf32>)
      outs(%all : tensor<?x?xf32>) -> tensor<?x?xf32>
  %gammas = linalg.broadcast ins(%gamma : tensor<?xf32>) outs(%all : tensor<?x?xf32>) dimensions = [0]
  %y = linalg.elemwise_binary {fun = #linalg.binary_fn<mul>} ins(%normal, %gammas : tensor<?x?xf32>, tensor<?x?xf32>)
      outs(%all : tensor<?x?xf32>) -> tensor<?x?xf32>
  return %y : tensor<?x?xf32>
}
