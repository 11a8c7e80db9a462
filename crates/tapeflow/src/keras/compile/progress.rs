//! An optimizer's state, and the order in which Keras stores it.

use std::collections::HashMap;

use serde_json::Value;

use super::optimizer::{initial_scale, innermost, kind_of};
use crate::engine::ops::cast::convert;
use crate::engine::tensor::Id;
use crate::keras::config::json::identifier;
use crate::keras::config::options::Options;
use crate::keras::unit::dims;
use crate::optimizers::{Descent, Optimizer};
use crate::{
    DType, Element, Module, Result, Tensor, Variable, cast, constant, expand_dims, keep_dims,
};
use crate::{math, reduce_mean, zeros};

/// The orders that releases of Keras have.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Order {
    Keras3,
    Keras2,
    /// That of `keras.optimizers.legacy`, and of files before 2.11: one slot after the other.
    BySlot,
}

/// One of the variables that Keras stores.
enum Entry<'a> {
    Steps,
    Rate,
    /// The steps since the loss scale changed, and the scale.
    GoodSteps,
    Scale,
    Slot(&'a Variable, &'static str),
    /// Nadam's running product, of which ours has a copy for each weight.
    Product,
    /// Adafactor's estimate for a matrix, which each step computes anew from its factors.
    Estimate(&'a Variable),
    /// A scalar that nothing reads.
    Unused(DType),
}

/// How far an optimizer has come.
#[derive(Clone, Default)]
pub(crate) struct Progress {
    /// The steps, those that only accumulate included.
    steps: i64,
    /// The steps since the loss scale changed, and the scale.
    scale: Option<(i64, f64)>,
    slots: HashMap<(Id, &'static str), Tensor>,
    /// The variables that it has been made for.
    variables: Vec<Variable>,
}

fn entries<'a>(
    serialized: &Value,
    variables: &'a [Variable],
    order: Order,
) -> Result<Vec<Entry<'a>>> {
    let inner = innermost(serialized);
    let (class, options) = (kind_of(identifier(inner))?.class, Options::of(inner));
    let mut entries = Vec::new();
    if order == Order::Keras3 && initial_scale(serialized)?.is_some() {
        entries.extend([
            Entry::Unused(DType::I64),
            Entry::Unused(DType::F32),
            Entry::GoodSteps,
            Entry::Scale,
        ]);
    }
    entries.push(Entry::Steps);
    if order == Order::Keras3 && !options.json("learning_rate").is_object() {
        entries.push(Entry::Rate);
    }

    // The slots of one round come weight by weight, and the rounds one after the other.
    let has_momentum = options.or("momentum", 0.0)? != 0.0;
    let when = |is_kept: bool, names: &'static [&'static str]| if is_kept { names } else { &[] };
    let common = [
        when(options.flag("use_ema")?, &["average"]),
        when(options.or("gradient_accumulation_steps", 1usize)? > 1, &["accumulated_gradient"]),
    ];
    let own: Vec<&[&str]> = match class {
        "SGD" => vec![when(has_momentum || order == Order::Keras2, &["momentum"])],
        "Adam" | "AdamW" => vec![&["m", "v"], when(options.flag("amsgrad")?, &["vhat"])],
        "Adamax" | "Nadam" | "Lamb" => vec![&["m", "v"]],
        "Lion" => vec![&["momentum"]],
        "RMSprop" => vec![
            &["rms"],
            when(has_momentum, &["momentum"]),
            when(options.flag("centered")?, &["mg"]),
        ],
        "Adagrad" => vec![&["accumulator"]],
        "Adadelta" => vec![&["accum_grad", "accum_var"]],
        "Ftrl" => vec![&["accumulator", "linear"]],
        "ScheduleFreeAdamW" => vec![&["z", "v"]],
        _ => Vec::new(),
    };
    for round in common.into_iter().chain(own) {
        for names in round.chunks(if order == Order::BySlot { 1 } else { 2 }) {
            entries.extend(
                variables
                    .iter()
                    .flat_map(|own| names.iter().map(move |name| Entry::Slot(own, name))),
            );
        }
    }
    let excluded: Vec<String> = options.or("exclude_layers", Vec::new())?;
    for variable in variables {
        let slots =
            |names: &'static [&'static str]| names.iter().map(|name| Entry::Slot(variable, name));
        let (rank, name) = (dims(variable).len(), variable.name());
        let is_excluded = excluded.iter().any(|word| name.contains(word))
            || options.or("exclude_embeddings", true)? && name.to_lowercase().contains("embedding");
        match class {
            "Adafactor" if rank >= 2 => {
                entries.extend(slots(&["r", "c"]).chain([Entry::Estimate(variable)]))
            }
            "Adafactor" => {
                entries.extend([DType::I32; 2].map(Entry::Unused).into_iter().chain(slots(&["v"])))
            }
            "Muon" if rank == 2 && !is_excluded => entries.extend(slots(&["momentum"])),
            "Muon" => entries.extend(slots(&["m", "v"])),
            _ => {}
        }
    }
    if class == "Nadam" && order == Order::Keras3 {
        entries.push(Entry::Product);
    }
    Ok(entries)
}

const PRODUCT: &str = "momentum_product";

fn scalar<T: Element>(value: &Tensor, dtype: DType) -> Result<T> {
    convert(value, dtype)?.scalar()
}

fn accumulated_steps(serialized: &Value) -> Result<i64> {
    Ok(Options::of(innermost(serialized)).or("gradient_accumulation_steps", 1i64)?.max(1))
}

impl Progress {
    /// The state that a file's `values` are, or `None` if they are not one for these `variables`.
    /// Keras too then starts afresh.
    pub(crate) fn decode(
        serialized: &Value,
        variables: &[Variable],
        order: Order,
        values: &[Tensor],
    ) -> Result<Option<Self>> {
        let entries = entries(serialized, variables, order)?;
        let mut progress = Self { variables: variables.to_vec(), ..Self::default() };
        for (entry, value) in entries.iter().zip(values) {
            let rank = match entry {
                Entry::Slot(_, "r" | "c") | Entry::Estimate(_) => value.rank()?,
                Entry::Slot(variable, _) if value.dims()? != dims(variable) => return Ok(None),
                Entry::Slot(..) => value.rank()?,
                _ => 0,
            };
            match entry {
                _ if value.rank()? != rank => return Ok(None),
                Entry::Steps => progress.steps = scalar(value, DType::I64)?,
                Entry::GoodSteps => progress.scale = Some((scalar(value, DType::I64)?, 1.0)),
                Entry::Scale => {
                    progress.scale.get_or_insert_default().1 = scalar(value, DType::F64)?
                }
                Entry::Slot(variable, name) => {
                    _ = progress.slots.insert((variable.id(), name), value.clone())
                }
                Entry::Product => progress
                    .slots
                    .extend(variables.iter().map(|own| ((own.id(), PRODUCT), value.clone()))),
                Entry::Rate | Entry::Estimate(_) | Entry::Unused(_) => {}
            }
        }
        Ok(Some(progress).filter(|own| entries.len() == values.len() && own.steps > 0))
    }

    /// The values that Keras stores for `variables`. Those that have no state here get zeros.
    pub(crate) fn encode(
        &self,
        serialized: &Value,
        variables: &[Variable],
        order: Order,
    ) -> Result<Vec<Tensor>> {
        let slot = |variable: &Variable, name| self.slots.get(&(variable.id(), name)).cloned();
        let blank = |variable: &Variable| zeros(dims(variable), variable.dtype());
        let (good_steps, scale) =
            self.scale.unwrap_or((0, initial_scale(serialized)?.unwrap_or(1.0)));
        let value = |entry| {
            Ok(match entry {
                Entry::Steps => constant(self.steps),
                Entry::Rate => {
                    constant(Options::of(innermost(serialized)).get::<f64>("learning_rate")? as f32)
                }
                Entry::GoodSteps => constant(good_steps),
                Entry::Scale => constant(scale as f32),
                Entry::Slot(variable, name) => slot(variable, name).unwrap_or_else(|| match name {
                    "r" => reduce_mean(blank(variable), -1),
                    "c" => reduce_mean(blank(variable), -2),
                    _ => blank(variable),
                }),
                Entry::Product => self
                    .variables
                    .iter()
                    .find_map(|own| slot(own, PRODUCT))
                    .unwrap_or(constant(1f32)),
                Entry::Estimate(variable) => match (slot(variable, "r"), slot(variable, "c")) {
                    (Some(rows), Some(columns)) => {
                        let shares = math::divide_no_nan(&rows, reduce_mean(&rows, keep_dims(-1)));
                        expand_dims(shares, -1) * expand_dims(columns, -2)
                    }
                    _ => blank(variable),
                },
                Entry::Unused(dtype) => zeros([0; 0], dtype),
            })
        };
        entries(serialized, variables, order)?.into_iter().map(value).collect()
    }

    pub(crate) fn of(optimizer: &Descent, serialized: &Value) -> Result<Self> {
        let counters: HashMap<_, _> = optimizer.named_variables().into_iter().collect();
        let count =
            |name: &str| counters.get(name).map_or(Ok(0), |own| own.value().scalar::<i64>());
        let steps = count("iter")? * accumulated_steps(serialized)? + count("accumulated_steps")?;
        let (good_steps, doublings) =
            (count("loss_scale_good_steps")?, count("loss_scale_doublings")?);
        let scale =
            initial_scale(serialized)?.map(|first| (good_steps, first * (doublings as f64).exp2()));
        let slots = optimizer.as_slot_keeper().map(|keeper| keeper.slots()).unwrap_or_default();
        let slots =
            slots.iter().map(|slot| ((slot.owner.id(), slot.name), slot.variable.snapshot()));
        Ok(Self {
            steps,
            scale,
            slots: slots.collect(),
            variables: optimizer.trained_variables().to_vec(),
        })
    }

    /// Whether it has the state of each of `variables`.
    pub(crate) fn covers(&self, variables: &[Variable]) -> bool {
        let own: std::collections::HashSet<_> = self.variables.iter().map(Variable::id).collect();
        variables.iter().all(|variable| own.contains(&variable.id()))
    }

    pub(crate) fn restore(&self, optimizer: &Descent, serialized: &Value) -> Result<()> {
        let every = accumulated_steps(serialized)?;
        let mut counts =
            vec![("iter", self.steps / every), ("accumulated_steps", self.steps % every)];
        if let (Some((good_steps, scale)), Some(first)) = (self.scale, initial_scale(serialized)?) {
            counts.extend([
                ("loss_scale_good_steps", good_steps),
                ("loss_scale_doublings", (scale / first).log2().round() as i64),
            ]);
        }
        for (name, variable) in optimizer.named_variables() {
            counts.iter().filter(|own| own.0 == name).try_for_each(|own| variable.assign(own.1))?;
        }
        for slot in optimizer.as_slot_keeper().map(|keeper| keeper.slots()).unwrap_or_default() {
            let value = self.slots.get(&(slot.owner.id(), slot.name));
            value
                .into_iter()
                .try_for_each(|value| slot.variable.assign(cast(value, slot.variable.dtype())))?;
        }
        Ok(())
    }
}
