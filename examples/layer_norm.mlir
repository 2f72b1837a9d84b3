// Layer norm over the rows of a 1024x4096 matrix.
func.func @layer_norm(%x: tensor<1024x4096xf32>, %gamma: tensor<4096xf32>, %beta: tensor<4096xf32>)
    -> tensor<1024x4096xf32>
    attributes {hacc.entry, hacc.function_kind = #hacc.function_kind<DEVICE>} {
  %zero = arith.constant 0.0 : f32
  %width = arith.constant 4096.0 : f32
  %epsilon = arith.constant 1.0e-5 : f32
  %row = tensor.empty() : tensor<1024xf32>
  %all = tensor.empty() : tensor<1024x4096xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%row : tensor<1024xf32>) -> tensor<1024xf32>

  %sum = linalg.reduce { arith.addf } ins(%x : tensor<1024x4096xf32>) outs(%zeros : tensor<1024xf32>) dimensions = [1]
  %mean = linalg.elemwise_binary {fun = #linalg.binary_fn<div>} ins(%sum, %width : tensor<1024xf32>, f32)
      outs(%row : tensor<1024xf32>) -> tensor<1024xf32>
  %means = linalg.broadcast ins(%mean : tensor<1024xf32>) outs(%all : tensor<1024x4096xf32>) dimensions = [1]
  %centred = linalg.elemwise_binary {fun = #linalg.binary_fn<sub>} ins(%x, %means : tensor<1024x4096xf32>, tensor<1024x4096xf32>)
      outs(%all : tensor<1024x4096xf32>) -> tensor<1024x4096xf32>

  %squares = linalg.elemwise_binary {fun = #linalg.binary_fn<mul>} ins(%centred, %centred : tensor<1024x4096xf32>, tensor<1024x4096xf32>)
      outs(%all : tensor<1024x4096xf32>) -> tensor<1024x4096xf32>
  %spread = linalg.reduce { arith.addf } ins(%squares : tensor<1024x4096xf32>) outs(%zeros : tensor<1024xf32>) dimensions = [1]
  %variance = linalg.elemwise_binary {fun = #linalg.binary_fn<div>} ins(%spread, %width : tensor<1024xf32>, f32)
      outs(%row : tensor<1024xf32>) -> tensor<1024xf32>
  %padded = linalg.elemwise_binary {fun = #linalg.binary_fn<add>} ins(%variance, %epsilon : tensor<1024xf32>, f32)
      outs(%row : tensor<1024xf32>) -> tensor<1024xf32>
  %deviation = hfusion.elemwise_unary {fun = #hfusion.unary_fn<sqrt>} ins(%padded : tensor<1024xf32>)
      outs(%row : tensor<1024xf32>) -> tensor<1024xf32>
  %deviations = linalg.broadcast ins(%deviation : tensor<1024xf32>) outs(%all : tensor<1024x4096xf32>) dimensions = [1]
  %normal = linalg.elemwise_binary {fun = #linalg.binary_fn<div>} ins(%centred, %deviations : tensor<1024x4096xf32>, tensor<1024x4096xf32>)
      outs(%all : tensor<1024x4096xf32>) -> tensor<1024x4096xf32>

  %gammas = linalg.broadcast ins(%gamma : tensor<4096xf32>) outs(%all : tensor<1024x4096xf32>) dimensions = [0]
  %betas = linalg.broadcast ins(%beta : tensor<4096xf32>) outs(%all : tensor<1024x4096xf32>) dimensions = [0]
  %scaled = linalg.elemwise_binary {fun = #linalg.binary_fn<mul>} ins(%normal, %gammas : tensor<1024x4096xf32>, tensor<1024x4096xf32>)
      outs(%all : tensor<1024x4096xf32>) -> tensor<1024x4096xf32>
  %y = linalg.elemwise_binary {fun = #linalg.binary_fn<add>} ins(%scaled, %betas : tensor<1024x4096xf32>, tensor<1024x4096xf32>)
      outs(%all : tensor<1024x4096xf32>) -> tensor<1024x4096xf32>
  return %y : tensor<1024x4096xf32>
}
