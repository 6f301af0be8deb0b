module @jit_main attributes {jax.uses_shape_polymorphism = true, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<i32>, %arg1: tensor<?x4xf32>) -> (tensor<?x4xi32> {jax.result_info = "result[0]"}) {
    %c = stablehlo.constant dense<1> : tensor<i32>
    %0 = stablehlo.get_dimension_size %arg1, dim = 0 : (tensor<?x4xf32>) -> tensor<i32>
    %1 = stablehlo.compare GE, %0, %c, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.custom_call @shape_assertion(%1, %0) {api_version = 2 : i32, error_message = "Input shapes do not match the polymorphic shapes specification. Expected value >= 1 for dimension variable 'b'. Using the following polymorphic shapes specifications: args[1].shape = (b, 4). Obtained dimension variables: 'b' = {0} from specification 'b' for dimension args[1].shape[0] (= {0}), . Please see https://docs.jax.dev/en/latest/501/shape-polymorphism.html#shape-assertion-errors for more details.", has_side_effect = true} : (tensor<i1>, tensor<i32>) -> ()
    %2 = call @_wrapped_jax_export_main(%arg0, %0, %arg1) : (tensor<i32>, tensor<i32>, tensor<?x4xf32>) -> tensor<?x4xi32>
    return %2 : tensor<?x4xi32>
  }
  func.func private @_wrapped_jax_export_main(%arg0: tensor<i32>, %arg1: tensor<i32>, %arg2: tensor<?x4xf32>) -> (tensor<?x4xi32> {jax.result_info = "result[0]"}) {
    %c = stablehlo.constant dense<4> : tensor<1xi32>
    %c_0 = stablehlo.constant dense<1> : tensor<1xi32>
    %c_1 = stablehlo.constant dense<15> : tensor<i32>
    %c_2 = stablehlo.constant dense<-1> : tensor<i32>
    %c_3 = stablehlo.constant dense<16> : tensor<1xi32>
    %0 = stablehlo.bitcast_convert %arg2 : (tensor<?x4xf32>) -> tensor<?x4xui32>
    %1 = stablehlo.get_dimension_size %0, dim = 0 : (tensor<?x4xui32>) -> tensor<i32>
    %c_4 = stablehlo.constant dense<4> : tensor<i32>
    %c_5 = stablehlo.constant dense<1> : tensor<i32>
    %2 = stablehlo.reshape %1 : (tensor<i32>) -> tensor<1xi32>
    %3 = stablehlo.reshape %c_4 : (tensor<i32>) -> tensor<1xi32>
    %4 = stablehlo.reshape %c_5 : (tensor<i32>) -> tensor<1xi32>
    %5 = stablehlo.concatenate %2, %3, %4, dim = 0 : (tensor<1xi32>, tensor<1xi32>, tensor<1xi32>) -> tensor<3xi32>
    %6 = stablehlo.dynamic_reshape %0, %5 : (tensor<?x4xui32>, tensor<3xi32>) -> tensor<?x4x1xui32>
    %c_6 = stablehlo.constant dense<0> : tensor<ui32>
    %7 = stablehlo.get_dimension_size %6, dim = 0 : (tensor<?x4x1xui32>) -> tensor<i32>
    %c_7 = stablehlo.constant dense<4> : tensor<i32>
    %c_8 = stablehlo.constant dense<1> : tensor<i32>
    %8 = stablehlo.reshape %7 : (tensor<i32>) -> tensor<1xi32>
    %9 = stablehlo.reshape %c_7 : (tensor<i32>) -> tensor<1xi32>
    %10 = stablehlo.reshape %c_8 : (tensor<i32>) -> tensor<1xi32>
    %11 = stablehlo.concatenate %8, %9, %10, dim = 0 : (tensor<1xi32>, tensor<1xi32>, tensor<1xi32>) -> tensor<3xi32>
    %12 = stablehlo.dynamic_broadcast_in_dim %c_6, %11, dims = [] : (tensor<ui32>, tensor<3xi32>) -> tensor<?x4x1xui32>
    %13 = stablehlo.shift_right_logical %6, %12 : tensor<?x4x1xui32>
    %c_9 = stablehlo.constant dense<8> : tensor<ui32>
    %14 = stablehlo.get_dimension_size %6, dim = 0 : (tensor<?x4x1xui32>) -> tensor<i32>
    %c_10 = stablehlo.constant dense<4> : tensor<i32>
    %c_11 = stablehlo.constant dense<1> : tensor<i32>
    %15 = stablehlo.reshape %14 : (tensor<i32>) -> tensor<1xi32>
    %16 = stablehlo.reshape %c_10 : (tensor<i32>) -> tensor<1xi32>
    %17 = stablehlo.reshape %c_11 : (tensor<i32>) -> tensor<1xi32>
    %18 = stablehlo.concatenate %15, %16, %17, dim = 0 : (tensor<1xi32>, tensor<1xi32>, tensor<1xi32>) -> tensor<3xi32>
    %19 = stablehlo.dynamic_broadcast_in_dim %c_9, %18, dims = [] : (tensor<ui32>, tensor<3xi32>) -> tensor<?x4x1xui32>
    %20 = stablehlo.shift_right_logical %6, %19 : tensor<?x4x1xui32>
    %c_12 = stablehlo.constant dense<16> : tensor<ui32>
    %21 = stablehlo.get_dimension_size %6, dim = 0 : (tensor<?x4x1xui32>) -> tensor<i32>
    %c_13 = stablehlo.constant dense<4> : tensor<i32>
    %c_14 = stablehlo.constant dense<1> : tensor<i32>
    %22 = stablehlo.reshape %21 : (tensor<i32>) -> tensor<1xi32>
    %23 = stablehlo.reshape %c_13 : (tensor<i32>) -> tensor<1xi32>
    %24 = stablehlo.reshape %c_14 : (tensor<i32>) -> tensor<1xi32>
    %25 = stablehlo.concatenate %22, %23, %24, dim = 0 : (tensor<1xi32>, tensor<1xi32>, tensor<1xi32>) -> tensor<3xi32>
    %26 = stablehlo.dynamic_broadcast_in_dim %c_12, %25, dims = [] : (tensor<ui32>, tensor<3xi32>) -> tensor<?x4x1xui32>
    %27 = stablehlo.shift_right_logical %6, %26 : tensor<?x4x1xui32>
    %c_15 = stablehlo.constant dense<24> : tensor<ui32>
    %28 = stablehlo.get_dimension_size %6, dim = 0 : (tensor<?x4x1xui32>) -> tensor<i32>
    %c_16 = stablehlo.constant dense<4> : tensor<i32>
    %c_17 = stablehlo.constant dense<1> : tensor<i32>
    %29 = stablehlo.reshape %28 : (tensor<i32>) -> tensor<1xi32>
    %30 = stablehlo.reshape %c_16 : (tensor<i32>) -> tensor<1xi32>
    %31 = stablehlo.reshape %c_17 : (tensor<i32>) -> tensor<1xi32>
    %32 = stablehlo.concatenate %29, %30, %31, dim = 0 : (tensor<1xi32>, tensor<1xi32>, tensor<1xi32>) -> tensor<3xi32>
    %33 = stablehlo.dynamic_broadcast_in_dim %c_15, %32, dims = [] : (tensor<ui32>, tensor<3xi32>) -> tensor<?x4x1xui32>
    %34 = stablehlo.shift_right_logical %6, %33 : tensor<?x4x1xui32>
    %35 = stablehlo.concatenate %13, %20, %27, %34, dim = 2 : (tensor<?x4x1xui32>, tensor<?x4x1xui32>, tensor<?x4x1xui32>, tensor<?x4x1xui32>) -> tensor<?x4x4xui32>
    %36 = stablehlo.convert %35 : (tensor<?x4x4xui32>) -> tensor<?x4x4xui8>
    %37 = stablehlo.bitcast_convert %36 : (tensor<?x4x4xui8>) -> tensor<?x4x4xui8>
    %38 = stablehlo.reshape %arg1 : (tensor<i32>) -> tensor<1xi32>
    %39 = stablehlo.concatenate %38, %c_3, dim = 0 : (tensor<1xi32>, tensor<1xi32>) -> tensor<2xi32>
    %40 = stablehlo.dynamic_reshape %37, %39 : (tensor<?x4x4xui8>, tensor<2xi32>) -> tensor<?x16xui8>
    %41 = stablehlo.iota dim = 0 : tensor<16xi32>
    %42 = stablehlo.broadcast_in_dim %c_2, dims = [] : (tensor<i32>) -> tensor<16xi32>
    %43 = stablehlo.multiply %42, %41 : tensor<16xi32>
    %44 = stablehlo.broadcast_in_dim %c_1, dims = [] : (tensor<i32>) -> tensor<16xi32>
    %45 = stablehlo.add %44, %43 : tensor<16xi32>
    %46 = stablehlo.reverse %45, dims = [0] : tensor<16xi32>
    %47 = stablehlo.broadcast_in_dim %46, dims = [0] : (tensor<16xi32>) -> tensor<16x1xi32>
    %48 = stablehlo.reshape %arg1 : (tensor<i32>) -> tensor<1xi32>
    %49 = stablehlo.concatenate %48, %c_0, dim = 0 : (tensor<1xi32>, tensor<1xi32>) -> tensor<2xi32>
    %50 = "stablehlo.dynamic_gather"(%40, %47, %49) <{dimension_numbers = #stablehlo.gather<offset_dims = [0], collapsed_slice_dims = [1], start_index_map = [1], index_vector_dim = 1>, indices_are_sorted = true}> : (tensor<?x16xui8>, tensor<16x1xi32>, tensor<2xi32>) -> tensor<?x16xui8>
    %51 = stablehlo.reverse %50, dims = [1] : tensor<?x16xui8>
    %52 = stablehlo.reshape %arg1 : (tensor<i32>) -> tensor<1xi32>
    %53 = stablehlo.concatenate %52, %c, %c, dim = 0 : (tensor<1xi32>, tensor<1xi32>, tensor<1xi32>) -> tensor<3xi32>
    %54 = stablehlo.dynamic_reshape %51, %53 : (tensor<?x16xui8>, tensor<3xi32>) -> tensor<?x4x4xui8>
    %55 = stablehlo.bitcast_convert %54 : (tensor<?x4x4xui8>) -> tensor<?x4x4xui8>
    %56 = stablehlo.convert %55 : (tensor<?x4x4xui8>) -> tensor<?x4x4xui32>
    %57 = stablehlo.iota dim = 0 : tensor<4xui32>
    %c_18 = stablehlo.constant dense<8> : tensor<ui32>
    %58 = stablehlo.broadcast_in_dim %c_18, dims = [] : (tensor<ui32>) -> tensor<4xui32>
    %59 = stablehlo.multiply %57, %58 : tensor<4xui32>
    %60 = stablehlo.get_dimension_size %56, dim = 0 : (tensor<?x4x4xui32>) -> tensor<i32>
    %c_19 = stablehlo.constant dense<4> : tensor<i32>
    %c_20 = stablehlo.constant dense<4> : tensor<i32>
    %61 = stablehlo.reshape %60 : (tensor<i32>) -> tensor<1xi32>
    %62 = stablehlo.reshape %c_19 : (tensor<i32>) -> tensor<1xi32>
    %63 = stablehlo.reshape %c_20 : (tensor<i32>) -> tensor<1xi32>
    %64 = stablehlo.concatenate %61, %62, %63, dim = 0 : (tensor<1xi32>, tensor<1xi32>, tensor<1xi32>) -> tensor<3xi32>
    %65 = stablehlo.dynamic_broadcast_in_dim %59, %64, dims = [2] : (tensor<4xui32>, tensor<3xi32>) -> tensor<?x4x4xui32>
    %66 = stablehlo.shift_left %56, %65 : tensor<?x4x4xui32>
    %c_21 = stablehlo.constant dense<0> : tensor<i32>
    %67 = stablehlo.convert %c_21 : (tensor<i32>) -> tensor<ui32>
    %68 = stablehlo.reduce(%66 init: %67) applies stablehlo.or across dimensions = [2] : (tensor<?x4x4xui32>, tensor<ui32>) -> tensor<?x4xui32>
    %69 = stablehlo.bitcast_convert %68 : (tensor<?x4xui32>) -> tensor<?x4xi32>
    return %69 : tensor<?x4xi32>
  }
}
