//! Products with a kernel, and embeddings.

use crate::engine::error::{ensure, error};
use crate::engine::ops::cast::cast_if_needed;
use crate::keras::builder::{Builder, Class, giving};
use crate::keras::call::Flow;
use crate::keras::config::options::dtype_called;
use crate::keras::unit::Apply;
use crate::{DType, Error, Result, Tensor, Variable, abs, cast, einsum, gather, greater, matmul};
use crate::{not_equal, reduce_mean, sign, stop_gradient, tanh, transpose, zeros};

pub(super) const CLASSES: &[Class] = &[
    Class::new(
        "Dense",
        "units activation use_bias kernel_* bias_* lora_rank lora_alpha quantization_config=null",
        dense,
    )
    .passing_masks(),
    Class::new("TernaryDense", "units threshold activation use_bias kernel_* bias_*", ternary)
        .passing_masks(),
    Class::new(
        "EinsumDense",
        "equation output_shape activation bias_axes kernel_* bias_* lora_rank lora_alpha \
         quantization_config=null",
        einsum_dense,
    ),
    Class::new(
        "Embedding",
        "input_dim output_dim mask_zero embeddings_* lora_rank lora_alpha quantization_config=null",
        embedding,
    )
    .taking_inputs_as_they_are(),
    Class::new(
        "ReversibleEmbedding",
        "input_dim output_dim mask_zero embeddings_* tie_weights reverse_dtype logit_soft_cap \
         quantization_config=null",
        embedding,
    )
    .arguments("inputs reverse")
    .taking_inputs_as_they_are(),
];

pub(super) fn biased(x: Tensor, bias: Option<&Variable>) -> Tensor {
    bias.into_iter().fold(x, |x, bias| x + bias)
}

/// A kernel, and with the option `lora_rank` its adapters.
pub(super) struct Kernel {
    weights: Variable,
    adapters: Option<([Variable; 2], f64)>,
}

impl Kernel {
    pub(super) fn new(builder: &mut Builder, name: &str, dims: &[usize]) -> Result<Self> {
        Ok(Self { weights: builder.weight(name, dims)?, adapters: None })
    }

    /// Adds the adapters, which come after the bias. A file has them merged into the kernel, and
    /// Keras starts both from zeros again.
    pub(super) fn adapted(self, builder: &mut Builder) -> Result<Self> {
        let Some(rank @ 1..) = builder.options.get::<Option<usize>>("lora_rank")? else {
            return Ok(self);
        };
        let dims = self.weights.shape().map_or(Ok(&[][..]), |shape| shape.dims())?;
        let (&outputs, inputs) = dims.split_last().ok_or(error!(Shape, "a kernel has axes"))?;
        ensure!(rank <= outputs.max(inputs.iter().product()), TooLarge, "no rank is {rank}");
        let mut adapter = |name, dims: Vec<usize>| {
            let variable =
                Variable::builder(zeros(dims, builder.dtype)).name(builder.path_of(name));
            Ok::<_, Error>(builder.keep(name, None, variable.build()?))
        };
        let pair = [
            adapter("lora_a", [inputs, &[rank]].concat())?,
            adapter("lora_b", vec![rank, outputs])?,
        ];
        self.weights.leave_out_of_training();
        let scale = builder.options.or("lora_alpha", rank as f64)? / rank as f64;
        Ok(Self { adapters: Some((pair, scale)), ..self })
    }

    pub(super) fn value(&self) -> Tensor {
        let adapt = |kernel, ([a, b], scale): &([Variable; 2], f64)| kernel + matmul(a, b) * *scale;
        self.adapters.iter().fold(self.weights.value(), adapt)
    }
}

fn dense(builder: &mut Builder) -> Result<Apply> {
    let (units, activation) = (builder.options.size("units")?, builder.activation("activation")?);
    let kernel = Kernel::new(builder, "kernel", &[builder.size(-1)?, units])?;
    let bias = builder.weight_if("use_bias", "bias", &[units])?;
    let kernel = kernel.adapted(builder)?;
    giving(move |call| {
        Ok(activation.apply(biased(matmul(call.floats()?, kernel.value()), bias.as_ref())))
    })
}

/// The kernel is rounded to -1, 0 and 1, and its gradient passes straight through.
fn ternary(builder: &mut Builder) -> Result<Apply> {
    let (units, activation) = (builder.options.size("units")?, builder.activation("activation")?);
    let kernel = builder.weight("kernel", &[builder.size(-1)?, units])?;
    let bias = builder.weight_if("use_bias", "bias", &[units])?;
    let threshold = builder.options.get::<Option<f64>>("threshold")?;
    giving(move |call| {
        let (kernel, mean) = (kernel.value(), reduce_mean(abs(&kernel), ..));
        let is_kept = match threshold {
            Some(threshold) => greater(abs(&kernel), threshold),
            None => greater(abs(&kernel), &mean * 0.5),
        };
        let rounded = stop_gradient(sign(&kernel) * cast(is_kept, call.dtype) - &kernel) + kernel;
        let product = matmul(call.floats()?, rounded);
        let product = if threshold.is_none() { product * mean } else { product };
        Ok(activation.apply(biased(product, bias.as_ref())))
    })
}

fn einsum_dense(builder: &mut Builder) -> Result<Apply> {
    let equation: String = builder.options.get("equation")?;
    let unreadable = || builder.options.refusal("equation");
    let (operands, output) = equation.split_once("->").ok_or_else(unreadable)?;
    let (input, kernel) = operands.split_once(',').ok_or_else(unreadable)?;

    // Letters are matched from the end that has no ellipsis. The output's shape lacks the batch.
    let input_sizes: Vec<_> = builder.shape()?.iter().collect();
    let output_sizes = [vec![None], builder.options.get("output_shape")?].concat();
    let size_in = |letters: &str, sizes: &[Option<usize>], letter| match letters.strip_prefix("...")
    {
        Some(rest) => *sizes.iter().rev().nth(rest.chars().rev().position(|own| own == letter)?)?,
        None => *sizes.get(letters.find(letter)?)?,
    };
    let size = |letter| {
        let size = size_in(output, &output_sizes, letter).or(size_in(input, &input_sizes, letter));
        size.ok_or_else(|| error!(Shape, "the size of {letter:?} in {equation:?} is not known"))
    };
    let dims = kernel.chars().map(size).collect::<Result<Vec<_>>>()?;
    let bias_dims = builder.options.get::<Option<String>>("bias_axes")?.map(|axes| {
        let letters = output.trim_matches('.').chars().skip_while(|&letter| !axes.contains(letter));
        let dims = letters.map(|letter| if axes.contains(letter) { size(letter) } else { Ok(1) });
        let elided =
            input.strip_suffix("...").map(|own| input_sizes.len().saturating_sub(own.len()));
        dims.chain((0..elided.unwrap_or(0)).map(|_| Ok(1))).collect::<Result<Vec<_>>>()
    });

    let kernel = Kernel::new(builder, "kernel", &dims)?;
    let bias = bias_dims.map(|dims| builder.weight("bias", &dims?)).transpose()?;
    let (kernel, activation) = (kernel.adapted(builder)?, builder.activation("activation")?);
    giving(move |call| {
        let product = einsum(&equation, [call.floats()?, kernel.value()]);
        Ok(activation.apply(biased(product, bias.as_ref())))
    })
}

fn embedding(builder: &mut Builder) -> Result<Apply> {
    let options = builder.options.clone();
    let (count, width) = (options.size("input_dim")?, options.size("output_dim")?);
    let table = Kernel::new(builder, "embeddings", &[count, width])?.adapted(builder)?;
    let is_tied = options.or("tie_weights", true)?;
    let untied = (!is_tied).then(|| builder.weight("reverse_embeddings", &[width, count]));
    let (untied, mask_zero) = (untied.transpose()?, options.flag("mask_zero")?);
    let cap = options.get::<Option<f64>>("logit_soft_cap")?;
    let reverse_dtype = options.get::<Option<String>>("reverse_dtype")?;
    let reverse_dtype = reverse_dtype.map_or(Ok(builder.dtype), |name| dtype_called(&name))?;
    giving(move |call| {
        let x = call.input()?;
        if call.flag("reverse")? {
            let kernel =
                untied.as_ref().map_or_else(|| transpose(table.value(), [1, 0]), Variable::value);
            let logits =
                matmul(cast_if_needed(x, reverse_dtype), cast_if_needed(kernel, reverse_dtype));
            return Ok(cap.iter().fold(logits, |logits, &cap| tanh(logits / cap) * cap).into());
        }
        let mask = mask_zero.then(|| not_equal(&x, 0));
        let indices = if x.dtype() == DType::I64 { x } else { cast_if_needed(x, DType::I32) };
        Ok(Flow::masked(gather(table.value(), indices, 0), mask))
    })
}
