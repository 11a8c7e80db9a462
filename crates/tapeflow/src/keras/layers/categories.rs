//! Numbers and strings as the indices of categories, and indices as vectors.

use crate::engine::error::{bail, ensure};
use crate::engine::graph::WireType;
use crate::engine::ops::cast::cast_if_needed;
use crate::engine::ops::create::iota;
use crate::engine::ops::require::require;
use crate::keras::builder::{Builder, Class, giving};
use crate::keras::config::options::Options;
use crate::keras::unit::Apply;
use crate::strings::{to_hash_bucket_fast, to_hash_bucket_strong};
use crate::tensorflow::{apply_op, attr};
use crate::{DType, Dim, Result, Side, Tensor, cast, equal, expand_dims, greater_equal, less};
use crate::{
    logical_and, math, minimum, one_hot, ones_like, reshape, searchsorted, select, squeeze,
};

pub(super) const CLASSES: &[Class] = &[
    Class::new("CategoryEncoding", "num_tokens output_mode sparse=false", category_encoding)
        .arguments("inputs count_weights")
        .taking_inputs_as_they_are(),
    Class::new(
        "Discretization",
        "bin_boundaries num_bins epsilon output_mode sparse=false",
        discretization,
    )
    .taking_inputs_as_they_are(),
    Class::new("Hashing", "num_bins mask_value salt output_mode sparse=false", hashing)
        .taking_inputs_as_they_are(),
    Class::new("HashedCrossing", "num_bins output_mode sparse=false", crossing)
        .taking_inputs_as_they_are(),
];

/// The option `output_mode`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Encoding {
    Index,
    OneHot,
    MultiHot,
    Count,
    TfIdf,
}

impl Encoding {
    pub(super) fn of(options: &Options) -> Result<Self> {
        use Encoding::{Count, Index, MultiHot, OneHot, TfIdf};
        let modes = [
            ("int", Index),
            ("one_hot", OneHot),
            ("multi_hot", MultiHot),
            ("binary", MultiHot),
            ("count", Count),
            ("tf_idf", TfIdf),
            ("tf-idf", TfIdf),
        ];
        options.choice("output_mode", &modes)
    }

    /// `indices` of `depth` categories. A negative index is none. A count adds `weights`.
    pub(super) fn apply(
        self,
        indices: Tensor,
        depth: usize,
        weights: Option<Tensor>,
    ) -> Result<Tensor> {
        let shape = indices.dynamic_shape();
        let is_column = shape.len() > 1 && indices.dim(-1).known() == Some(1);
        let (lead, rows) = match (self, &shape[..]) {
            (Self::Index, _) => return Ok(indices),
            (Self::OneHot, _) if is_column => return Ok(one_hot(squeeze(indices, -1), depth)),
            (Self::OneHot, _) => return Ok(one_hot(indices, depth)),
            (_, [_]) => (Vec::new(), Dim::from(1)),
            (_, [rows, _]) => (vec![rows.clone()], rows.clone()),
            _ => bail!(Shape, "categories are counted in rows, and not in {}", indices.spec()?),
        };
        let indices = reshape(&indices, [rows.clone(), indices.dim(-1)]);
        let weights = weights.map_or(ones_like(cast(&indices, DType::F32)), |weights| {
            reshape(cast_if_needed(weights, DType::F32), indices.dynamic_shape())
        });
        let is_category = logical_and(greater_equal(&indices, 0), less(&indices, depth));
        let starts = expand_dims(cast_if_needed(iota(&rows), DType::I64) * depth, 1);
        let cells = select(is_category, starts + indices, -1);
        let counts = math::unsorted_segment_sum(weights, cells, rows * depth);
        let counts = reshape(counts, [lead, vec![depth.into()]].concat());
        Ok(if self == Self::MultiHot { minimum(counts, 1) } else { counts })
    }
}

fn category_encoding(builder: &mut Builder) -> Result<Apply> {
    let (encoding, depth) = (Encoding::of(&builder.options)?, builder.options.size("num_tokens")?);
    giving(move |call| {
        let weights = call.flows("count_weights").first().map(|flow| flow.values.clone());
        let indices = cast_if_needed(call.input()?, DType::I64);
        let is_category = logical_and(greater_equal(&indices, 0), less(&indices, depth));
        let indices = match encoding {
            Encoding::OneHot => indices,
            _ => require(indices, is_category, "a category is not below `num_tokens`"),
        };
        encoding.apply(indices, depth, weights)
    })
}

fn discretization(builder: &mut Builder) -> Result<Apply> {
    let boundaries: Vec<f64> = builder.options.get("bin_boundaries")?;
    ensure!(boundaries.is_sorted(), InvalidArgument, "the boundaries are out of order");
    let (encoding, depth) = (Encoding::of(&builder.options)?, boundaries.len() + 1);
    // TensorFlow keeps the boundaries in single precision.
    let boundaries = cast(boundaries, DType::F32);
    giving(move |call| {
        let x = call.input()?;
        let dtype = if x.dtype() == DType::F32 { DType::F32 } else { DType::F64 };
        let flat = reshape(cast_if_needed(x.clone(), dtype), [-1]);
        let bins = searchsorted(cast_if_needed(boundaries.clone(), dtype), flat, Side::Right);
        encoding.apply(reshape(cast_if_needed(bins, DType::I64), x.dynamic_shape()), depth, None)
    })
}

/// The option `salt`, as the key of a strong hash.
pub(super) fn salt(options: &Options) -> Result<Option<[u64; 2]>> {
    match options.or::<Vec<i64>>("salt", Vec::new())?[..] {
        [] => Ok(None),
        [both] => Ok(Some([both as u64; 2])),
        [first, second] => Ok(Some([first as u64, second as u64])),
        _ => Err(options.refusal("salt")),
    }
}

/// The bucket of each string, or of each number's decimal digits.
pub(super) fn bucket(x: Tensor, buckets: usize, salt: Option<[u64; 2]>) -> Result<Tensor> {
    let text = match x.dtype() {
        DType::String => x,
        _ => apply_op(
            "AsString",
            vec![attr("T", DType::I64), attr("fill", "")],
            [cast_if_needed(x, DType::I64)],
        )?
        .remove(0),
    };
    Ok(match salt {
        Some(key) => to_hash_bucket_strong(text, buckets, key),
        None => to_hash_bucket_fast(text, buckets),
    })
}

fn hashing(builder: &mut Builder) -> Result<Apply> {
    let options = &builder.options;
    let (encoding, bins, salt) =
        (Encoding::of(options)?, options.size("num_bins")?, salt(options)?);
    let padding = options.get::<Option<Tensor>>("mask_value")?.filter(|_| bins > 1);
    giving(move |call| {
        let x = call.input()?;
        let indices = match &padding {
            Some(padding) => {
                let is_padding = equal(&x, cast_if_needed(padding.clone(), x.dtype()));
                select(is_padding, 0, bucket(x, bins - 1, salt)? + 1)
            }
            None => bucket(x, bins, salt)?,
        };
        encoding.apply(indices, bins, None)
    })
}

fn crossing(builder: &mut Builder) -> Result<Apply> {
    /// What `tf.sparse.cross_hashed` starts each hash from.
    const HASH_KEY: i64 = 0x00DE_CAFC_AFFE;
    let (encoding, bins) = (Encoding::of(&builder.options)?, builder.options.size("num_bins")?);
    giving(move |call| {
        let inputs = call.inputs();
        ensure!(inputs.len() >= 2, InvalidArgument, "a cross takes at least two inputs");
        let column = |x: Tensor| {
            let x = if x.dtype() == DType::String { x } else { cast_if_needed(x, DType::I64) };
            reshape(&x, [x.dim(0), 1.into()])
        };
        let columns: Vec<_> = inputs.iter().map(|flow| column(flow.values.clone())).collect();
        let dtypes = columns.iter().map(|x| x.spec().cloned().map(WireType::Tensor));
        let dtypes = dtypes.collect::<Result<Vec<_>>>()?;
        let attributes = vec![
            attr("N", 0i64),
            attr("hashed_output", true),
            attr("num_buckets", bins as i64),
            attr("hash_key", HASH_KEY),
            attr("sparse_types", &dtypes[..0]),
            attr("dense_types", &dtypes[..]),
            attr("out_type", DType::I64),
            attr("internal_type", DType::I64),
        ];
        let crossed = apply_op("SparseCross", attributes, columns)?.swap_remove(1);
        encoding.apply(reshape(crossed, inputs[0].values.dynamic_shape()), bins, None)
    })
}
