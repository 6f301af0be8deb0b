module @jit_main attributes {jax.uses_shape_polymorphism = true, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<i32>, %arg1: tensor<?x4xf32>) -> (tensor<?x4xf32> {jax.result_info = "result[0]"}) {
    %c = stablehlo.constant dense<1> : tensor<i32>
    %0 = stablehlo.get_dimension_size %arg1, dim = 0 : (tensor<?x4xf32>) -> tensor<i32>
    %1 = stablehlo.compare GE, %0, %c, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.custom_call @shape_assertion(%1, %0) {api_version = 2 : i32, error_message = "Input shapes do not match the polymorphic shapes specification. Expected value >= 1 for dimension variable 'b'. Using the following polymorphic shapes specifications: args[1].shape = (b, 4). Obtained dimension variables: 'b' = {0} from specification 'b' for dimension args[1].shape[0] (= {0}), . Please see https://docs.jax.dev/en/latest/501/shape-polymorphism.html#shape-assertion-errors for more details.", has_side_effect = true} : (tensor<i1>, tensor<i32>) -> ()
    %2 = call @_wrapped_jax_export_main(%arg0, %0, %arg1) : (tensor<i32>, tensor<i32>, tensor<?x4xf32>) -> tensor<?x4xf32>
    return %2 : tensor<?x4xf32>
  }
  func.func private @_wrapped_jax_export_main(%arg0: tensor<i32>, %arg1: tensor<i32>, %arg2: tensor<?x4xf32>) -> (tensor<?x4xf32> {jax.result_info = "result[0]"}) {
    %c = stablehlo.constant dense<4> : tensor<1xi32>
    %cst = stablehlo.constant dense<2.000000e+00> : tensor<bf16>
    %cst_0 = stablehlo.constant dense<9.900000e+01> : tensor<f32>
    %cst_1 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %0 = stablehlo.convert %arg2 : (tensor<?x4xf32>) -> tensor<?x4xbf16>
    %1:2 = stablehlo.while(%iterArg = %0, %iterArg_2 = %arg2) : tensor<?x4xbf16>, tensor<?x4xf32>
    cond {
      %2 = stablehlo.abs %iterArg_2 : tensor<?x4xf32>
      %3 = stablehlo.reduce(%2 init: %cst_1) applies stablehlo.add across dimensions = [0, 1] : (tensor<?x4xf32>, tensor<f32>) -> tensor<f32>
      %4 = stablehlo.compare LT, %3, %cst_0, FLOAT : (tensor<f32>, tensor<f32>) -> tensor<i1>
      stablehlo.return %4 : tensor<i1>
    } do {
      %2 = stablehlo.reshape %arg1 : (tensor<i32>) -> tensor<1xi32>
      %3 = stablehlo.concatenate %2, %c, dim = 0 : (tensor<1xi32>, tensor<1xi32>) -> tensor<2xi32>
      %4 = stablehlo.dynamic_broadcast_in_dim %cst, %3, dims = [] : (tensor<bf16>, tensor<2xi32>) -> tensor<?x4xbf16>
      %5 = stablehlo.multiply %iterArg, %4 : tensor<?x4xbf16>
      %6 = stablehlo.bitcast_convert %5 : (tensor<?x4xbf16>) -> tensor<?x4xui16>
      %7 = stablehlo.convert %6 : (tensor<?x4xui16>) -> tensor<?x4xui32>
      %cst_3 = stablehlo.constant dense<1.600000e+01> : tensor<bf16>
      %8 = stablehlo.get_dimension_size %5, dim = 0 : (tensor<?x4xbf16>) -> tensor<i32>
      %c_4 = stablehlo.constant dense<4> : tensor<i32>
      %9 = stablehlo.reshape %8 : (tensor<i32>) -> tensor<1xi32>
      %10 = stablehlo.reshape %c_4 : (tensor<i32>) -> tensor<1xi32>
      %11 = stablehlo.concatenate %9, %10, dim = 0 : (tensor<1xi32>, tensor<1xi32>) -> tensor<2xi32>
      %12 = stablehlo.dynamic_broadcast_in_dim %cst_3, %11, dims = [] : (tensor<bf16>, tensor<2xi32>) -> tensor<?x4xbf16>
      %13 = stablehlo.convert %12 : (tensor<?x4xbf16>) -> tensor<?x4xui32>
      %14 = stablehlo.shift_left %7, %13 : tensor<?x4xui32>
      %15 = stablehlo.bitcast_convert %14 : (tensor<?x4xui32>) -> tensor<?x4xf32>
      stablehlo.return %5, %15 : tensor<?x4xbf16>, tensor<?x4xf32>
    }
    return %1#1 : tensor<?x4xf32>
  }
}
