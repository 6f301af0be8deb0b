module @jit_main attributes {jax.uses_shape_polymorphism = true, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<i32> {jax.global_constant = "_platform_index"}, %arg1: tensor<?x4xf32>) -> (tensor<?x4xf32> {jax.result_info = "result[0]"}) {
    %c = stablehlo.constant dense<1> : tensor<i32>
    %0 = stablehlo.get_dimension_size %arg1, dim = 0 : (tensor<?x4xf32>) -> tensor<i32>
    %1 = stablehlo.compare GE, %0, %c, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.custom_call @shape_assertion(%1, %0) {api_version = 2 : i32, error_message = "Input shapes do not match the polymorphic shapes specification. Expected value >= 1 for dimension variable 'b'. Using the following polymorphic shapes specifications: args[1].shape = (b, 4). Obtained dimension variables: 'b' = {0} from specification 'b' for dimension args[1].shape[0] (= {0}), . Please see https://docs.jax.dev/en/latest/501/shape-polymorphism.html#shape-assertion-errors for more details.", has_side_effect = true} : (tensor<i1>, tensor<i32>) -> ()
    %2 = call @_wrapped_jax_export_main(%arg0, %0, %arg1) : (tensor<i32>, tensor<i32>, tensor<?x4xf32>) -> tensor<?x4xf32>
    return %2 : tensor<?x4xf32>
  }
  func.func private @_wrapped_jax_export_main(%arg0: tensor<i32> {jax.global_constant = "_platform_index"}, %arg1: tensor<i32> {jax.global_constant = "b"}, %arg2: tensor<?x4xf32>) -> (tensor<?x4xf32> {jax.result_info = "result[0]"}) {
    %0 = stablehlo.convert %arg2 : (tensor<?x4xf32>) -> tensor<?x4xf8E4M3FN>
    %1 = stablehlo.bitcast_convert %0 : (tensor<?x4xf8E4M3FN>) -> tensor<?x4xui8>
    %2 = stablehlo.popcnt %1 : tensor<?x4xui8>
    %3 = stablehlo.add %1, %2 : tensor<?x4xui8>
    %4 = stablehlo.subtract %3, %2 : tensor<?x4xui8>
    %5 = stablehlo.bitcast_convert %4 : (tensor<?x4xui8>) -> tensor<?x4xf8E4M3FN>
    %6 = stablehlo.convert %5 : (tensor<?x4xf8E4M3FN>) -> tensor<?x4xf32>
    return %6 : tensor<?x4xf32>
  }
}
