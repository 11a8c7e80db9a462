//! Attention of queries to keys.

use super::dense::biased;
use super::elementwise::hidden;
use super::noise::{dropped, rate};
use crate::engine::error::ensure;
use crate::engine::ops::create::iota;
use crate::engine::ops::dims::product;
use crate::engine::tensor::resolve_axis;
use crate::keras::builder::{Builder, Class, known_size, sizes_of};
use crate::keras::call::{Call, Flow, INPUTS};
use crate::keras::unit::Apply;
use crate::nn::{self, Mask};
use crate::random::Generator;
use crate::{Dim, Result, Tensor, Variable, abs, broadcast_to, expand_dims, greater_equal, less};
use crate::{linalg, logical_and, matmul, reduce_sum, reshape, select, tanh, transpose};

const OF_HEADS: &str = "query value key query_mask value_mask key_mask attention_mask \
                        return_attention_scores training use_causal_mask";

pub(super) const CLASSES: &[Class] = &[
    Class::new("Attention AdditiveAttention", "use_scale score_mode dropout seed", plain)
        .arguments("inputs mask training return_attention_scores use_causal_mask"),
    Class::new(
        "MultiHeadAttention",
        "num_heads key_dim value_dim dropout use_bias use_gate output_shape attention_axes \
         sliding_window flash_attention seed kernel_* bias_*",
        with_heads,
    )
    .arguments(OF_HEADS),
    Class::new(
        "GroupedQueryAttention",
        "head_dim num_query_heads num_key_value_heads dropout use_bias use_gate sliding_window \
         flash_attention seed kernel_* bias_*",
        with_heads,
    )
    .arguments(OF_HEADS),
];

/// The dropout of a layer's weights of attention.
struct Thinning(Option<(f64, Generator)>);

impl Thinning {
    fn of(builder: &mut Builder) -> Result<Self> {
        let rate = rate(builder, "dropout")?;
        Ok(Self(if rate > 0.0 { Some((rate, builder.generator()?)) } else { None }))
    }

    fn apply(&self, weights: Tensor, call: &Call) -> Tensor {
        let active = self.0.iter().filter(|_| call.is_training);
        active.fold(weights, |weights, (rate, generator)| dropped(weights, *rate, generator))
    }
}

/// How far each query is after each key, as `[1, queries, keys]`.
fn distances(query: &Tensor, value: &Tensor) -> Tensor {
    expand_dims(expand_dims(iota(&query.dim(1)), 1) - iota(&value.dim(1)), 0)
}

fn with_scores(output: Flow, scores: Tensor, call: &Call) -> Result<Vec<Flow>> {
    let scores = call.flag("return_attention_scores")?.then(|| scores.into());
    Ok([output].into_iter().chain(scores).collect())
}

fn plain(builder: &mut Builder) -> Result<Apply> {
    let is_additive = builder.class == "AdditiveAttention";
    let is_concat = builder.options.choice("score_mode", &[("dot", false), ("concat", true)])?;
    let inputs = builder.call.inputs();
    ensure!(
        matches!(inputs.len(), 2 | 3),
        InvalidArgument,
        "it takes queries, values and perhaps keys"
    );
    let dims = if is_additive { vec![known_size(&inputs[0].values, -1)?] } else { Vec::new() };
    let has_scale = builder.options.or("use_scale", is_additive)?;
    let scale = has_scale.then(|| builder.weight("scale", &dims)).transpose()?;
    let weight = is_concat.then(|| builder.weight("concat_score_weight", &[])).transpose()?;
    let (thinning, is_keras_2) = (Thinning::of(builder)?, builder.version.is_keras_2());
    Ok(Box::new(move |call| {
        let inputs = call.inputs();
        ensure!(inputs.len() >= 2, InvalidArgument, "it takes queries, values and perhaps keys");
        let [query, value, key] = [0, 1, inputs.len() - 1].map(|at| &inputs[at].values);
        let scaled = |x: Tensor| scale.iter().fold(x, |x, scale| x * scale);
        let sums = || expand_dims(query, -2) + expand_dims(key, -3);
        let scores = match &weight {
            _ if is_additive => reduce_sum(scaled(tanh(sums())), -1),
            Some(weight) => reduce_sum(tanh(scaled(sums())), -1) * weight,
            None => scaled(matmul(query, linalg::matrix_transpose(key))),
        };
        let causal =
            call.flag("use_causal_mask")?.then(|| greater_equal(distances(query, value), 0));
        let mask =
            inputs[1].mask.iter().map(|own| expand_dims(own, -2)).chain(causal).reduce(logical_and);
        let weights = nn::softmax(hidden(scores, mask.as_ref()), -1);
        let weights =
            mask.iter().filter(|_| !is_keras_2).fold(weights, |all, mask| select(mask, all, 0));
        let weights = thinning.apply(weights, call);
        let own = inputs[0].mask.clone();
        let output =
            own.iter().fold(matmul(&weights, value), |x, own| select(expand_dims(own, -1), x, 0));
        with_scores(Flow::masked(output, own), weights, call)
    }))
}

/// A product over the last axes of its input.
struct Projection {
    kernel: Variable,
    bias: Option<Variable>,
    inputs: usize,
    outputs: Vec<usize>,
}

impl Projection {
    fn new(
        builder: &mut Builder,
        names: (&str, &str),
        inputs: &[usize],
        outputs: &[usize],
    ) -> Result<Self> {
        builder.holder(names, |part| {
            let kernel = part.weight("kernel", &[inputs, outputs].concat())?;
            let bias = part.weight_if("use_bias", "bias", outputs)?;
            Ok(Self { kernel, bias, inputs: inputs.len(), outputs: outputs.to_vec() })
        })
    }

    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let shape = x.dynamic_shape();
        let (lead, inner) = shape.split_at(shape.len().saturating_sub(self.inputs));
        let rows = reshape(x, [lead, &[product(inner)]].concat());
        let columns: usize = self.outputs.iter().product();
        let sums = matmul(rows, reshape(&self.kernel, [-1, columns as i64]));
        let shape = lead.iter().cloned().chain(self.outputs.iter().map(|&size| size.into()));
        Ok(biased(reshape(sums, shape.collect::<Vec<Dim>>()), self.bias.as_ref()))
    }
}

/// The queries, the values and the keys of a call.
fn operands(call: &Call) -> Result<[&Flow; 3]> {
    let value = call.flow("value")?;
    Ok([call.flow(INPUTS)?, value, call.flows("key").first().copied().unwrap_or(value)])
}

struct Heads {
    query: Projection,
    key: Projection,
    gate: Option<Projection>,
    value: Projection,
    output: Projection,
    /// The axes that attend, and the others but the last, of the projected queries.
    attending: Vec<usize>,
    others: Vec<usize>,
    window: Option<usize>,
    thinning: Thinning,
    is_keras_2: bool,
}

fn with_heads(builder: &mut Builder) -> Result<Apply> {
    let options = builder.options.clone();
    let [query, value, key] = operands(&builder.call)?.map(|flow| flow.values.clone());
    let [of_query, of_value, of_key] = [&query, &value, &key].map(|x| known_size(x, -1));
    let (of_query, is_grouped) = (of_query?, builder.class == "GroupedQueryAttention");
    let names = match is_grouped {
        true => ["num_query_heads", "num_key_value_heads", "head_dim"],
        false => ["num_heads", "num_heads", "key_dim"],
    };
    let (heads, groups, depth) =
        (options.size(names[0])?, options.size(names[1])?, options.size(names[2])?);
    ensure!(
        heads.is_multiple_of(groups),
        InvalidArgument,
        "{heads} heads do not make {groups} groups"
    );
    let (width, outputs) =
        (options.or("value_dim", depth)?, options.or("output_shape", vec![of_query])?);
    let rank = query.rank()?;
    let attending: Vec<i64> = options.or("attention_axes", (1..rank as i64 - 1).collect())?;
    let attending = attending.into_iter().map(|axis| resolve_axis(axis, rank));
    let attending = attending.collect::<Result<Vec<_>>>()?;

    let mut projection = |role: &str, inputs: &[usize], outputs: &[usize]| {
        let path = format!("{}{role}_dense", if is_grouped || role == "gate" { "_" } else { "" });
        let name = if role == "output" { "attention_output" } else { role };
        Projection::new(builder, (&path, name), inputs, outputs)
    };
    let heads = Heads {
        query: projection("query", &[of_query], &[heads, depth])?,
        key: projection("key", &[of_key?], &[groups, depth])?,
        gate: (options.flag("use_gate")?)
            .then(|| projection("gate", &[of_query], &[heads, width]))
            .transpose()?,
        value: projection("value", &[of_value?], &[groups, width])?,
        output: projection("output", &[heads, width], &outputs)?,
        others: (0..rank).filter(|axis| !attending.contains(axis)).collect(),
        attending,
        window: options.get("sliding_window")?,
        thinning: Thinning::of(builder)?,
        is_keras_2: builder.version.is_keras_2(),
    };
    Ok(Box::new(move |call| heads.attend(call)))
}

impl Heads {
    /// Which keys each query sees, apart from a causal mask that is alone.
    fn mask(&self, call: &Call) -> Result<Option<Tensor>> {
        let [query, value, key] = operands(call)?;
        let own = |name, flow: &Flow, axis| {
            Some(expand_dims(call.flags(name).or(flow.mask.clone())?, axis))
        };
        let distances = || distances(&query.values, &value.values);
        let masks = [
            own("query_mask", query, -1),
            own("value_mask", value, -2),
            own("key_mask", key, -2),
            self.window.map(|window| less(abs(distances()), window)),
            call.flags("attention_mask"),
        ];
        let mask = masks.into_iter().flatten().reduce(logical_and);
        let causal = call.flag("use_causal_mask")?.then(|| greater_equal(distances(), 0));
        Ok(mask.map(|mask| causal.into_iter().fold(mask, logical_and)))
    }

    /// `x` as `[others..., heads, places, depth]`, with each head repeated to make `heads`.
    fn by_head(&self, x: Tensor) -> Result<Tensor> {
        let (mut shape, heads) = (sizes_of(&x, 2)?, self.query.outputs[0]);
        let (last, groups) = (shape.len() - 1, known_size(&x, -2)?);
        let mut x = x;
        if groups < heads {
            let copies = [&shape[..last], &[(heads / groups).into()], &shape[last..]].concat();
            shape[last - 1] = heads.into();
            x = reshape(broadcast_to(expand_dims(x, -2), copies), &shape[..]);
        }
        let x = transpose(x, [&self.others[..], &self.attending, &[last]].concat());
        let moved = sizes_of(&x, self.others.len() + 1)?;
        let (lead, rest) = moved.split_at(self.others.len());
        Ok(reshape(&x, [lead, &[product(&rest[..rest.len() - 1]), x.dim(-1)]].concat()))
    }

    fn attend(&self, call: &Call) -> Result<Vec<Flow>> {
        let [query, value, key] = operands(call)?;
        let queries = self.by_head(self.query.apply(&query.values)?)?;
        let keys = self.by_head(self.key.apply(&key.values)?)?;
        let values = self.by_head(self.value.apply(&value.values)?)?;
        let lead = sizes_of(&queries, self.others.len())?[..self.others.len()].to_vec();
        let places = |x: &Tensor| -> Vec<_> {
            self.attending.iter().map(|&axis| x.dim(axis as isize)).collect()
        };
        let (is_causal, mask) = (call.flag("use_causal_mask")?, self.mask(call)?);
        let shows_weights = self.thinning.0.is_some() || call.flag("return_attention_scores")?;

        let (mixed, weights) = if mask.is_none() && !shows_weights {
            let mask = if is_causal { Mask::Causal } else { Mask::None };
            (nn::attention(&queries, keys, values, mask), queries)
        } else {
            let causal =
                is_causal.then(|| greater_equal(distances(&query.values, &value.values), 0));
            let shape = [lead.clone(), places(&query.values), places(&value.values)].concat();
            let heads_axis = -2 * self.attending.len() as isize - 1;
            let mask = mask.or(causal).map(|mask| {
                let missing = mask.rank().unwrap_or(shape.len())..shape.len();
                missing.fold(mask, |mask, _| expand_dims(mask, heads_axis))
            });
            let scale = (self.query.outputs[1] as f64).sqrt().recip();
            let scores = matmul(queries * scale, linalg::matrix_transpose(keys));
            let flat = scores.dynamic_shape();
            let scores = reshape(hidden(reshape(scores, &shape[..]), mask.as_ref()), flat.clone());
            let weights = reshape(nn::softmax(scores, -1), shape);
            // Otherwise Keras lets a query that sees no key attend to all alike.
            let zeroes_masked = !self.is_keras_2 && (shows_weights || query.values.rank()? != 3);
            let weights = mask
                .iter()
                .filter(|_| zeroes_masked)
                .fold(weights, |all, mask| select(mask, all, 0));
            (matmul(reshape(self.thinning.apply(weights.clone(), call), flat), values), weights)
        };

        let mixed = reshape(&mixed, [lead, places(&query.values), vec![mixed.dim(-1)]].concat());
        let order = [&self.others[..], &self.attending, &[query.values.rank()?]].concat();
        let back = (0..order.len()).filter_map(|axis| order.iter().position(|&own| own == axis));
        let mut mixed = transpose(mixed, back.collect::<Vec<_>>());
        if let Some(gate) = &self.gate {
            mixed *= nn::sigmoid(gate.apply(&query.values)?);
        }
        with_scores(Flow::masked(self.output.apply(&mixed)?, query.mask.clone()), weights, call)
    }
}
