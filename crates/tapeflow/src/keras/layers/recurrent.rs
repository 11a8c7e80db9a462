//! Recurrent layers: cells that are taken over the steps of a sequence.

use serde_json::Value;

use super::convolution::Sliding;
use super::dense::biased;
use super::layout::Layout;
use super::noise::{dropped, rate};
use crate::engine::error::{bail, ensure, error};
use crate::engine::ops::cast::{cast_if_needed, widen};
use crate::engine::ops::dims::product;
use crate::keras::builder::{Builder, Class, sizes_of};
use crate::keras::call::{Call, Flow};
use crate::keras::config::json::{class_of, items};
use crate::keras::config::topology::stored_names;
use crate::keras::custom::mode;
use crate::keras::unit::Apply;
use crate::layers::{
    GRU, LSTM, Recurred, RecurrentOptions, RecurrentSettings, Sequences, SimpleRNN,
};
use crate::nn::Padding;
use crate::{Dim, Result, Tensor, Variable, concat, dims, expand_dims, ones, reshape, reverse, s};
use crate::{select, split, zeros};

pub(super) const CLASSES: &[Class] = &[
    Class::new(
        "SimpleRNN LSTM GRU",
        "units activation recurrent_activation use_bias unit_forget_bias reset_after kernel_* \
         recurrent_* bias_* dropout recurrent_dropout seed return_sequences return_state \
         go_backwards stateful unroll zero_output_for_mask use_cudnn",
        layer,
    )
    .arguments("sequences initial_state mask training"),
    Class::new(
        "ConvLSTM1D ConvLSTM2D ConvLSTM3D",
        "filters kernel_size strides padding data_format dilation_rate activation \
         recurrent_activation use_bias unit_forget_bias kernel_* recurrent_* bias_* dropout \
         recurrent_dropout seed return_sequences return_state go_backwards stateful unroll \
         zero_output_for_mask",
        layer,
    )
    .arguments("sequences initial_state mask training"),
    Class::new(
        "RNN",
        "cell return_sequences return_state go_backwards stateful unroll zero_output_for_mask",
        layer,
    )
    .arguments("sequences initial_state mask training"),
    Class::new(
        "SimpleRNNCell LSTMCell GRUCell",
        "units activation recurrent_activation use_bias unit_forget_bias reset_after kernel_* \
         recurrent_* bias_* dropout recurrent_dropout seed",
        one_step,
    )
    .arguments("inputs states training"),
    Class::new("StackedRNNCells", "cells", one_step).arguments("inputs states training"),
];

/// A cell, as it runs over whole sequences.
struct Cell {
    /// The number of tensors in its state.
    parts: usize,
    /// The last axis of its outputs.
    units: usize,
    run: Box<dyn Fn(Tensor, RecurrentOptions) -> Result<Recurred> + Send + Sync>,
}

/// The cells of a layer, or of a cell, on inputs that have `features`.
fn cells(builder: &mut Builder, mut features: usize) -> Result<Vec<Cell>> {
    let inner: Vec<(String, &Value)> = match builder.class {
        "RNN" => vec![("cell".to_owned(), &builder.layer["config"]["cell"])],
        "StackedRNNCells" => {
            let layers = items(&builder.layer["config"]["cells"]);
            stored_names(layers)
                .into_iter()
                .map(|name| format!("cells/{name}"))
                .zip(layers)
                .collect()
        }
        class if class.ends_with("Cell") => return Ok(vec![dense_cell(builder, features)?]),
        class => {
            let make = if class.starts_with("Conv") { convolutional_cell } else { dense_cell };
            return Ok(vec![builder.holder(("cell", "cell"), |cell| make(cell, features))?]);
        }
    };
    let mut all = Vec::new();
    for (path, layer) in inner {
        let is_cell = class_of(layer).contains("Cell");
        ensure!(is_cell, Unsupported, "{:?} is not one of Keras's cells", class_of(layer));
        all.extend(
            builder.holder_of((&path, &path.replace('/', "_")), layer, |inner| {
                cells(inner, features)
            })?,
        );
        features = all.last().map_or(features, |cell: &Cell| cell.units);
    }
    ensure!(!all.is_empty(), Damaged, "the layer has no cell");
    Ok(all)
}

fn settings(
    builder: &mut Builder,
) -> Result<(RecurrentSettings, Option<crate::random::Generator>)> {
    let settings = RecurrentSettings {
        activation: builder.activation("activation")?.function,
        recurrent_activation: builder.activation("recurrent_activation")?.function,
        dropout: rate(builder, "dropout")?,
        recurrent_dropout: rate(builder, "recurrent_dropout")?,
        reset_after: builder.options.flag("reset_after")?,
        ..RecurrentSettings::DEFAULT
    };
    let is_random = settings.dropout + settings.recurrent_dropout > 0.0;
    Ok((settings, is_random.then(|| builder.generator()).transpose()?))
}

fn dense_cell(builder: &mut Builder, features: usize) -> Result<Cell> {
    let (units, kind) = (builder.options.size("units")?, builder.class.trim_end_matches("Cell"));
    let gates = match kind {
        "LSTM" => 4,
        "GRU" => 3,
        "SimpleRNN" => 1,
        other => bail!(Unsupported, "{other:?} is not one of Keras's cells"),
    };
    let kernel = builder.weight("kernel", &[features, gates * units])?;
    let kernels = [kernel, builder.weight("recurrent_kernel", &[units, gates * units])?];
    let has_two_biases = kind == "GRU" && builder.options.flag("reset_after")?;
    let bias_dims = &[2, gates * units][usize::from(!has_two_biases)..];
    let bias = builder.weight_if("use_bias", "bias", bias_dims)?;
    let (settings, generator) = settings(builder)?;
    macro_rules! of {
        ($layer:ident) => {{
            let layer = $layer::of(kernels, bias, generator, settings)?;
            Box::new(move |x, options| layer.run(x, options))
        }};
    }
    Ok(match kind {
        "LSTM" => Cell { parts: 2, units, run: of!(LSTM) },
        "GRU" => Cell { parts: 1, units, run: of!(GRU) },
        _ => Cell { parts: 1, units, run: of!(SimpleRNN) },
    })
}

/// Its maps are flattened for the loop, which takes vectors.
fn convolutional_cell(builder: &mut Builder, channels: usize) -> Result<Cell> {
    let (sliding, units) = (Sliding::of(builder)?, builder.options.size("filters")?);
    let kernel = builder.weight("kernel", &sliding.kernel_dims([channels, 4 * units]))?;
    let recurrent = builder.weight("recurrent_kernel", &sliding.kernel_dims([units, 4 * units]))?;
    let bias = builder.weight_if("use_bias", "bias", &[4 * units])?;
    let (settings, generator) = settings(builder)?;
    let run = move |x: Tensor, mut options: RecurrentOptions| {
        let generator = generator.as_ref().filter(|_| options.is_training);
        // Each gate has a dropout of its own, which is the same at every step.
        let kept = |shape: &[Dim], rate: f64| -> Vec<Tensor> {
            let draw = |generator| dropped(ones(shape, x.dtype().computed_as()), rate, generator);
            generator.filter(|_| rate > 0.0).map_or(Vec::new(), |own| [own; 4].map(draw).into())
        };
        let project = |x: Tensor,
                       kernel: &Variable,
                       kept: &[Tensor],
                       op: &dyn Fn(Tensor, Tensor) -> Tensor| {
            let kernel = widen(kernel.value());
            let gates = || split(&kernel, 4, -1).into_iter().zip(kept);
            match kept {
                [] => op(x, kernel.clone()),
                _ => concat(gates().map(|(kernel, kept)| op(&x * kept, kernel)), -1),
            }
        };
        let (batch, steps, frame) = (x.dim(0), x.dim(1), sizes_of(&x, 3)?[2..].to_vec());
        let of_inputs = kept(&[&[batch.clone(), 1.into()], &frame[..]].concat(), settings.dropout);
        let frames = [&[batch.clone() * &steps], &frame[..]].concat();
        let convolve = |x, kernel| sliding.convolve(reshape(x, frames.clone()), kernel);
        let sums = project(widen(x.clone()), &kernel, &of_inputs, &convolve);
        let sums = biased(cast_if_needed(sums, x.dtype()), bias.as_ref());

        let cells = sizes_of(&sums, frame.len())?[1..frame.len()].to_vec();
        let maps = |lead: &[Dim], units: usize| [lead, &cells[..], &[units.into()]].concat();
        let (lead, width) = ([batch.clone()], product(&cells) * units);
        let flat = |x: Tensor| reshape(x, [batch.clone(), width.clone()]);
        options.initial_state =
            options.initial_state.map(|all| all.into_iter().map(flat).collect());
        let sums = reshape(sums, dims![&batch, &steps, width.clone() * 4]);
        let of_state = kept(&maps(&lead, units), settings.recurrent_dropout);
        let same = sliding.dense(Padding::Same);
        let step = |x, state: &[Tensor]| {
            let [last, memory] = [0, 1].map(|part| reshape(&state[part], maps(&lead, units)));
            let own = project(last, &recurrent, &of_state, &|x, kernel| same.convolve(x, kernel));
            let parts = split(own + reshape(x, maps(&lead, 4 * units)), 4, -1);
            let gate = |index: usize| (settings.recurrent_activation)(parts[index].clone());
            let memory = gate(1) * memory + gate(0) * (settings.activation)(parts[2].clone());
            vec![flat(gate(3) * (settings.activation)(memory.clone())), flat(memory)]
        };
        let all = Sequences::new(sums, 2, width.clone(), options)?.recur(Tensor::clone, step)?;
        Ok(Recurred {
            sequences: reshape(all.sequences, maps(&[batch.clone(), steps], units)),
            state: all.state.into_iter().map(|part| reshape(part, maps(&lead, units))).collect(),
        })
    };
    Ok(Cell { parts: 2, units, run: Box::new(run) })
}

/// Runs `cells` one above the other. No step of one needs a later step of the one below.
fn run_all(
    cells: &[Cell],
    x: Tensor,
    first: Vec<Tensor>,
    options: RecurrentOptions,
) -> Result<Recurred> {
    let (given, parts) = (first.len(), cells.iter().map(|cell| cell.parts).sum::<usize>());
    ensure!(
        given == 0 || given == parts,
        InvalidArgument,
        "the state has {parts} tensors, not {given}"
    );
    let (mut first, mut all) = (first.into_iter(), Recurred { sequences: x, state: Vec::new() });
    for cell in cells {
        let initial_state = (given > 0).then(|| first.by_ref().take(cell.parts).collect());
        let own = (cell.run)(all.sequences, RecurrentOptions { initial_state, ..options.clone() })?;
        all = Recurred { sequences: own.sequences, state: [all.state, own.state].concat() };
    }
    Ok(all)
}

fn values_of(call: &Call, name: &str) -> Vec<Tensor> {
    call.flows(name)
        .into_iter()
        .map(|flow| cast_if_needed(flow.values.clone(), call.dtype))
        .collect()
}

/// A cell that is called as a layer.
fn one_step(builder: &mut Builder) -> Result<Apply> {
    let cells = cells(builder, builder.size(-1)?)?;
    Ok(Box::new(move |call| {
        let options = RecurrentOptions::default().mode(mode(call.is_training));
        let all =
            run_all(&cells, expand_dims(call.floats()?, 1), values_of(call, "states"), options)?;
        Ok([all.sequences.slice(s![.., 0])].into_iter().chain(all.state).map(Flow::from).collect())
    }))
}

fn layer(builder: &mut Builder) -> Result<Apply> {
    let (options, layout) = (builder.options.clone(), Layout::of(&builder.options)?);
    let (returns_all, returns_state) =
        (options.flag("return_sequences")?, options.flag("return_state")?);
    let (is_backwards, zeroes_masked) =
        (options.flag("go_backwards")?, options.flag("zero_output_for_mask")?);
    let passes_mask = returns_all && builder.version.keeps_masks_of_sequences();
    let is_keras_2 = builder.version.is_keras_2();
    let cells = cells(builder, builder.size(layout.in_sequences().channel_axis())?)?;
    let kept = if options.flag("stateful")? { kept_state(builder, &cells)? } else { Vec::new() };
    Ok(Box::new(move |call| {
        let turned = |x: Tensor| if is_backwards { reverse(x, 1) } else { x };
        let mut first = values_of(call, "initial_state");
        // Keras 3 hands a layer its input's mask only if the call has no other tensors.
        let mask = if is_keras_2 || first.is_empty() { call.mask() } else { call.flags("mask") };
        let (x, mask) = (layout.in_sequences().to_last(call.floats()?)?, mask.map(turned));
        if first.is_empty() {
            first = kept.iter().map(Variable::value).collect();
        }
        let first = first.into_iter().map(|part| layout.to_last(part)).collect::<Result<_>>()?;
        let options = RecurrentOptions { mask: mask.clone(), ..Default::default() };
        let all = run_all(&cells, turned(x), first, options.mode(mode(call.is_training)))?;

        let state =
            all.state.into_iter().map(|part| layout.back(part)).collect::<Result<Vec<_>>>()?;
        kept.iter().zip(&state).try_for_each(|(kept, part)| kept.assign(part))?;
        let mut outputs = layout.in_sequences().back(all.sequences)?;
        if let Some(mask) = mask.filter(|_| zeroes_masked) {
            let mask = (2..outputs.rank()?).fold(mask, |mask, _| expand_dims(mask, -1));
            outputs = select(mask, outputs, 0);
        }
        let output = if returns_all { outputs } else { outputs.slice(s![.., -1]) };
        let output = Flow::masked(output, call.mask().filter(|_| passes_mask));
        Ok([output]
            .into_iter()
            .chain(state.into_iter().filter(|_| returns_state).map(Flow::from))
            .collect())
    }))
}

/// The variables in which a stateful layer keeps its state from one batch to the next. As in
/// Keras, they are not stored.
fn kept_state(builder: &mut Builder, cells: &[Cell]) -> Result<Vec<Variable>> {
    ensure!(!builder.class.starts_with("Conv"), Unsupported, "a ConvLSTM cannot be stateful");
    let no_batch = |_| error!(Unsupported, "a stateful layer needs a batch of a fixed size");
    let batch = builder.size(0).map_err(no_batch)?;
    let parts = cells.iter().flat_map(|cell| vec![cell.units; cell.parts]).enumerate();
    let variable = |(index, units)| {
        let name = format!("state_{index}");
        let variable = Variable::builder(zeros([batch, units], builder.dtype)).trainable(false);
        Ok(builder.keep(&name, None, variable.name(builder.path_of(&name)).build()?))
    };
    parts.map(variable).collect()
}
