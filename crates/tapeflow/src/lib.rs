//! TensorFlow's training core in pure Rust: tensors, variables, gradient tapes, traced functions
//! and sessions.
//!
//! ```
//! use tapeflow::{self as tf, GradientTape, Variable};
//!
//! let w = Variable::new([[0.0f32], [0.0]])?;
//! let x = tf::constant([[1.0f32, 0.0], [1.0, 1.0], [1.0, 2.0]]);
//! let y = tf::constant([[1.0f32], [3.0], [5.0]]);
//!
//! for _ in 0..500 {
//!     let tape = GradientTape::new();
//!     let loss = tf::reduce_mean(tf::square(tf::matmul(&x, &w) - &y), ..);
//!     w.assign_sub(tape.gradient(&loss, &w)? * 0.1)?;
//! }
//! assert_eq!(format!("{:.3}", w.value()), "[[1.]\n [2.]]");
//! # Ok::<(), tf::Error>(())
//! ```
//!
//! Ops are free functions with the names, modules and argument order of TensorFlow's Python. Start
//! with [`Tensor`], [`Variable`] and [`GradientTape`]; then [`layers`], [`Module`](trait@Module)
//! and [`optimizers`]; then [`function`] and [`Session`]; then [`Checkpoint`] and [`saved_model`].

#![forbid(unsafe_code)]

// Lets the derive macro name this crate from within it.
extern crate self as tapeflow;

pub mod config;
pub mod data;
pub mod debugging;
pub mod distribute;
pub mod initializers;
pub mod io;
pub mod layers;
pub mod losses;
pub mod op;
pub mod optimizers;
pub mod profiler;
pub mod random;
pub mod raw_ops;
pub mod saved_model;
pub mod summary;

mod autodiff;
mod checkpoint;
mod control;
mod deadline;
mod device;
mod error;
mod graph;
mod interop;
mod module;
mod nest;
mod ops;
mod scoped;
mod tensor;
mod variable;

pub use half::{bf16, f16};
pub use num_complex::Complex;
pub use tapeflow_derive::Module;

pub use autodiff::{ForwardAccumulator, gradients, hessian, hessian_vector_product};
pub use autodiff::{GradientTape, OrNone, OrZeros, Paused, Persistent, Plain, Sources};
pub use autodiff::{custom_gradient, or_none, or_zeros, override_gradient, recompute_grad};
pub use checkpoint::{Checkpoint, CheckpointManager, CheckpointReader, RestoreReport};
pub use control::{TensorArray, cond, map_fn, scan, switch_case, while_loop};
pub use deadline::with_timeout;
pub use device::{Device, device};
pub use distribute::{Aggregation, Synchronization};
pub use error::{Error, ErrorKind, Result};
pub use graph::{Function, Traceable, executing_eagerly, function, run_functions_eagerly};
pub use graph::{
    Graph, ImportedNode, Operation, Session, SessionOptions, control_dependencies, group,
};
pub use graph::{name_scope, named, placeholder, placeholder_with_default};
pub use module::Module;
pub use nest::Nest;
pub use tensor::{
    DType, Element, Integer, Integers, IntoTensor, Literal, Shape, Tensor, TensorSpec, constant,
};
pub use variable::{Variable, VariableBuilder};

pub use ops::bitcast::bitcast;
pub use ops::blocks::{batch_to_space, space_to_batch};
pub use ops::broadcast::{broadcast_to, tile};
pub use ops::cast::cast;
pub use ops::create::{
    OneHotOptions, eye, fill, linspace, one_hot, one_hot_with, ones, ones_like, range, zeros,
    zeros_like,
};
pub use ops::dims::{Dim, DynamicShape, shape, size};
pub use ops::elementwise::arithmetic::{clip_by_value, complex, truncatediv, truncatemod};
pub use ops::formulas::broadcast_dynamic_shape;
pub use ops::gather::{GatherOptions, gather, gather_nd, gather_with};
pub use ops::identity::{ensure_shape, identity, stop_gradient};
pub use ops::join::{concat, split, split_sizes, stack, unstack};
pub use ops::masks::{boolean_mask, dynamic_partition, dynamic_stitch, repeat, setdiff1d, where_};
pub use ops::norms::{clip_by_global_norm, clip_by_norm};
pub use ops::order::{Direction, Side, argsort, searchsorted, sort, unique, unique_with_counts};
pub use ops::pad::{PadMode, pad, pad_with};
pub use ops::rearrange::{meshgrid, reverse_sequence, roll, sequence_mask};
pub use ops::reduce::{Axes, keep_dims};
pub use ops::reshape::{expand_dims, reshape, squeeze, transpose};
pub use ops::scatter::{
    scatter_nd, tensor_scatter_nd_add, tensor_scatter_nd_max, tensor_scatter_nd_min,
    tensor_scatter_nd_sub, tensor_scatter_nd_update,
};
pub use ops::select::select;
pub use ops::slice::{reverse, slice};
pub use ops::slicing::{NewAxis, SliceItem};
pub use ops::sparse::IndexedSlices;

pub use linalg::{MatMulOptions, einsum, matmul, matmul_with, norm, tensordot};
pub use math::{
    abs, acos, acosh, add, add_n, argmax, argmin, asin, asinh, atan, atan2, atanh, cos, cosh,
    cumsum, divide, equal, exp, floor, greater, greater_equal, less, less_equal, log, logical_and,
    logical_not, logical_or, maximum, minimum, multiply, negative, not_equal, pow, reduce_all,
    reduce_any, reduce_logsumexp, reduce_max, reduce_mean, reduce_min, reduce_prod, reduce_sum,
    round, sigmoid, sign, sin, sinh, sqrt, square, subtract, tan, tanh,
};

/// The version of this crate.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Element-wise mathematics and reductions. The commonest are at the crate's root too.
pub mod math {
    pub use crate::ops::cumulative::{
        CumulativeOptions, cumprod, cumprod_with, cumsum, cumsum_with, cumulative_logsumexp,
        cumulative_logsumexp_with,
    };
    pub use crate::ops::elementwise::activations::{sigmoid, softplus, tanh};
    pub use crate::ops::elementwise::arithmetic::round as rint;
    pub use crate::ops::elementwise::arithmetic::{
        abs, add, angle, ceil, conj, divide, divide_no_nan, floor, floordiv, floormod, imag,
        maximum, minimum, multiply, multiply_no_nan, negative, pow, real, reciprocal, round, sign,
        square, squared_difference, subtract,
    };
    pub use crate::ops::elementwise::functions::{
        acos, acosh, asin, asinh, atan, atan2, atanh, cos, cosh, erf, erfc, exp, expm1, log, log1p,
        rsqrt, sin, sinh, sqrt, tan,
    };
    pub use crate::ops::elementwise::logic::{
        equal, greater, greater_equal, is_finite, is_inf, is_nan, less, less_equal, logical_and,
        logical_not, logical_or, logical_xor, not_equal,
    };
    pub use crate::ops::elementwise::special::{
        bessel_i0e, bessel_i1e, betainc, digamma, erfinv, igamma, igammac, lgamma, ndtri,
        polygamma, xdivy, xlog1py, xlogy, zeta,
    };
    pub use crate::ops::formulas::{count_nonzero, log_sigmoid};
    pub use crate::ops::norms::{l2_normalize, norm as reduce_euclidean_norm};
    pub use crate::ops::order::{in_top_k, top_k};
    pub use crate::ops::rearrange::invert_permutation;
    pub use crate::ops::reduce::{
        argmax, argmin, reduce_all, reduce_any, reduce_max, reduce_mean, reduce_min, reduce_prod,
        reduce_sum,
    };
    pub use crate::ops::segment::{
        bincount, segment_max, segment_mean, segment_min, segment_prod, segment_sum,
        unsorted_segment_max, unsorted_segment_mean, unsorted_segment_min, unsorted_segment_prod,
        unsorted_segment_sqrt_n, unsorted_segment_sum,
    };
    pub use crate::ops::sparse::add_n;
    pub use crate::ops::statistics::{reduce_logsumexp, reduce_std, reduce_variance};
}

/// Linear algebra.
pub mod linalg {
    pub use crate::ops::einsum::einsum;
    pub use crate::ops::factor::{
        Triangle, cholesky, cholesky_solve, det, eigh, eigvalsh, inv, logdet, qr, slogdet, solve,
        svd, svdvals, triangular_solve,
    };
    pub use crate::ops::matmul::{MatMulOptions, matmul, matmul_with};
    pub use crate::ops::matrices::{
        DiagOptions, band_part, diag, diag_part, diag_part_with, diag_with, set_diag,
        set_diag_with, trace,
    };
    pub use crate::ops::norms::{global_norm, norm};
    pub use crate::ops::products::{adjoint, cross, matvec, tensordot};
    pub use crate::ops::reshape::matrix_transpose;
}

/// Operations on the bits of integers.
pub mod bitwise {
    pub use crate::ops::elementwise::bits::{
        bitwise_and, bitwise_or, bitwise_xor, invert, left_shift, right_shift,
    };
}

/// Fourier transforms.
pub mod signal {
    pub use crate::ops::fourier::{
        fft, fft2d, fft3d, ifft, ifft2d, ifft3d, irfft, irfft2d, irfft3d, rfft, rfft2d, rfft3d,
    };
}

/// Reductions over groups of chosen rows, as of an embedding.
pub mod sparse {
    pub use crate::ops::segment::{
        sparse_segment_mean as segment_mean, sparse_segment_sqrt_n as segment_sqrt_n,
        sparse_segment_sum as segment_sum,
    };
}

/// Ops on images.
pub mod image {
    pub use crate::ops::formulas::extract_patches;
    pub use crate::ops::resize::{ResizeMethod, ResizeOptions, Sampling, resize, resize_with};
}

/// The ops of neural networks.
pub mod nn {
    pub use crate::ops::attention::{Mask, attention};
    pub use crate::ops::blocks::{depth_to_space, space_to_depth};
    pub use crate::ops::conv::ConvOptions;
    pub use crate::ops::conv::{
        Conv2dOptions, conv2d, conv2d_transpose, conv2d_transpose_with, conv2d_with,
        depthwise_conv2d, depthwise_conv2d_with,
    };
    pub use crate::ops::elementwise::activations::{
        approximate_gelu, elu, gelu, leaky_relu, relu, relu6, selu, sigmoid, silu, softplus,
        softsign, tanh,
    };
    pub use crate::ops::formulas::{
        l2_loss, local_response_normalization, separable_conv2d, weighted_cross_entropy_with_logits,
    };
    pub use crate::ops::normalize::{
        BatchNormOptions, batch_normalization, bias_add, fused_batch_norm, layer_norm,
    };
    pub use crate::ops::pool::{
        Pool2dOptions, avg_pool2d, avg_pool2d_with, max_pool2d, max_pool2d_with,
    };
    pub use crate::ops::softmax::{
        log_softmax, sigmoid_cross_entropy_with_logits, softmax, softmax_cross_entropy_with_logits,
        sparse_softmax_cross_entropy_with_logits,
    };
    pub use crate::ops::statistics::moments;
    pub use crate::ops::volumes::{
        avg_pool1d, avg_pool3d, conv1d, conv1d_transpose, conv1d_with, conv3d, conv3d_with,
        max_pool1d, max_pool3d,
    };
    pub use crate::ops::window::Padding;
    pub use crate::random::dropout::{dropout, stateless_dropout};
}

/// Has the tests compile and run the snippets of the manual.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../../README.md")]
    struct Readme;
    #[doc = include_str!("../../../docs/tapes-and-variables.md")]
    struct TapesAndVariables;
    #[doc = include_str!("../../../docs/functions-and-sessions.md")]
    struct FunctionsAndSessions;
    #[doc = include_str!("../../../docs/tensorflow-files.md")]
    struct TensorFlowFiles;
    #[doc = include_str!("../../../docs/long-runs.md")]
    struct LongRuns;
    #[doc = include_str!("../../../docs/coming-from-tensorflow.md")]
    struct ComingFromTensorFlow;
    #[doc = include_str!("../../../docs/distributed.md")]
    struct Distributed;
    #[doc = include_str!("../../../docs/gpu.md")]
    struct Gpus;
}
