//! Keras's optimizers and schedules, from their serialised forms.

use serde_json::{Value, json};

use super::settings::object;
use crate::engine::error::{bail, ensure, error};
use crate::keras::config::json::{class_of, identifier};
use crate::keras::config::options::Options;
use crate::keras::survey::check_known;
use crate::optimizers::schedules::{
    CosineDecay, CosineDecayRestarts, ExponentialDecay, InverseTimeDecay, PiecewiseConstantDecay,
    PolynomialDecay, Schedule,
};
use crate::optimizers::{self, Descent};
use crate::{Result, Tensor, Variable, less, select};

const OF_EVERY_OPTIMIZER: &str = "name learning_rate weight_decay clipnorm global_clipnorm clipvalue \
    use_ema ema_momentum ema_overwrite_frequency loss_scale_factor gradient_accumulation_steps";

/// One of Keras's classes.
pub(crate) struct Kind {
    pub(crate) class: &'static str,
    options: &'static str,
    make: fn(&[Variable], f64, &Options) -> Result<Descent>,
}

/// Defines the table. An option before `;` is set by the method of its name.
macro_rules! kinds {
    ($($class:literal $type:ident [$($option:ident)* $(; $others:literal $more:expr)?])*) => {
        const KINDS: &[Kind] = &[$(Kind {
            class: $class,
            options: concat!($(stringify!($option), " ",)* $($others)?),
            make: |variables, rate, options| {
                let optimizer = optimizers::$type::new(variables, rate)?;
                $(let optimizer = match options.get(stringify!($option))? {
                    Some(value) => optimizer.$option(value),
                    None => optimizer,
                };)*
                $(let optimizer = $more(optimizer, variables, options)?;)?
                Ok(optimizer.into_dyn())
            },
        },)*];
    };
}

kinds! {
    "SGD" Sgd [momentum nesterov]
    "Adam" Adam [beta_1 beta_2 epsilon amsgrad]
    "AdamW" AdamW [beta_1 beta_2 epsilon amsgrad]
    "Adamax" Adamax [beta_1 beta_2 epsilon]
    "Nadam" Nadam [beta_1 beta_2 epsilon]
    "Lamb" Lamb [beta_1 beta_2 epsilon]
    "Lion" Lion [beta_1 beta_2]
    "RMSprop" RmsProp [rho momentum epsilon centered]
    "Adagrad" Adagrad [initial_accumulator_value epsilon]
    "Adadelta" Adadelta [rho epsilon]
    "Adafactor" Adafactor [beta_2_decay epsilon_1 epsilon_2 clip_threshold; "relative_step" as_it_is]
    "ScheduleFreeAdamW" ScheduleFreeAdamW [beta_1 beta_2 epsilon warmup_steps]
    "Ftrl" Ftrl [
        learning_rate_power initial_accumulator_value l1_regularization_strength
        l2_regularization_strength l2_shrinkage_regularization_strength beta
    ]
    "Muon" Muon [
        adam_beta_1 adam_beta_2 adam_weight_decay epsilon exclude_embeddings muon_a muon_b muon_c
        adam_lr_ratio momentum ns_steps nesterov; "rms_rate exclude_layers" muon
    ]
}

fn as_it_is<O>(optimizer: O, _: &[Variable], _: &Options) -> Result<O> {
    Ok(optimizer)
}

fn muon(
    muon: optimizers::Muon,
    variables: &[Variable],
    options: &Options,
) -> Result<optimizers::Muon> {
    ensure!(options.or("ns_steps", 5usize)? <= 100, TooLarge, "Muon takes at most 100 steps");
    let words: Vec<String> = options.or("exclude_layers", Vec::new())?;
    let are_plain = words
        .iter()
        .all(|word| word.chars().all(|own| own.is_alphanumeric() || "_/-".contains(own)));
    ensure!(are_plain, Unsupported, "Muon's `exclude_layers` holds a pattern, and not a name");
    let excluded =
        variables.iter().filter(|own| words.iter().any(|word| own.name().contains(word)));
    let muon = muon.exclude_layers(excluded.cloned().collect());
    Ok(if options.0.contains_key("rms_rate") {
        muon.rms_rate(options.get("rms_rate")?)
    } else {
        muon
    })
}

pub(crate) fn kind_of(name: &str) -> Result<&'static Kind> {
    let kind = KINDS.iter().find(|kind| kind.class.eq_ignore_ascii_case(name));
    kind.ok_or_else(|| error!(Unsupported, "the optimizer {name:?} is not supported"))
}

pub(crate) fn default_optimizer(kind: &Kind) -> Value {
    object("optimizers", kind.class, json!({"learning_rate": default_rate(kind)}))
}

fn default_rate(kind: &Kind) -> f64 {
    match kind.class {
        "SGD" => 0.01,
        "ScheduleFreeAdamW" => 0.0025,
        _ => 0.001,
    }
}

/// The optimizer that takes the steps, within one that scales the loss.
pub(crate) fn innermost(optimizer: &Value) -> &Value {
    if class_of(optimizer) == "LossScaleOptimizer" {
        &optimizer["config"]["inner_optimizer"]
    } else {
        optimizer
    }
}

/// What a dynamic loss scale starts from, if the optimizer has one.
pub(crate) fn initial_scale(optimizer: &Value) -> Result<Option<f64>> {
    let is_scaled = class_of(optimizer) == "LossScaleOptimizer";
    is_scaled.then(|| Options::of(optimizer).or("initial_scale", 32768.0)).transpose()
}

pub(crate) fn optimizer(serialized: &Value, variables: &[Variable]) -> Result<Descent> {
    let inner = innermost(serialized);
    let (kind, options) = (kind_of(identifier(inner))?, Options::of(inner));
    let known = [OF_EVERY_OPTIMIZER, kind.options];
    options.0.iter().try_for_each(|(name, value)| check_known(known, kind.class, name, value))?;

    let rate = options.json("learning_rate");
    let fixed =
        if rate.is_object() { 0.0 } else { options.or("learning_rate", default_rate(kind))? };
    let mut descent = (kind.make)(variables, fixed, &options)?;
    if rate.is_object() {
        descent = descent.schedule(schedule(rate)?);
    }
    macro_rules! set {
        ($($name:literal $method:ident)*) => {$(
            if let Some(value) = options.get($name)? {
                descent = descent.$method(value);
            }
        )*};
    }
    set! {
        "weight_decay" weight_decay "clipnorm" clip_norm "global_clipnorm" global_clip_norm
        "clipvalue" clip_value "use_ema" use_ema "ema_momentum" ema_momentum
        "ema_overwrite_frequency" ema_overwrite_frequency "loss_scale_factor" loss_scale_factor
        "gradient_accumulation_steps" gradient_accumulation_steps
    }
    if let Some(scale) = initial_scale(serialized)? {
        descent = descent.dynamic_loss_scale_from(
            scale,
            Options::of(serialized).or("dynamic_growth_steps", 2000)?,
        );
    }
    Ok(descent)
}

/// A schedule that starts with a straight line from one rate to another.
#[derive(Debug)]
struct Ramp {
    rates: [f64; 2],
    steps: u64,
    then: Box<dyn Schedule>,
}

impl Schedule for Ramp {
    fn rate(&self, step: &Tensor) -> Tensor {
        let ([from, to], steps) = (self.rates, self.steps as f64);
        if self.steps == 0 {
            return self.then.rate(step);
        }
        select(
            less(step, steps),
            step / steps * (to - from) + from,
            self.then.rate(&(step - steps)),
        )
    }
}

fn schedule(serialized: &Value) -> Result<Ramp> {
    let options = Options::of(serialized);
    let (first, staircase) =
        (options.or("initial_learning_rate", 0.0)?, options.flag("staircase")?);
    let (mut rates, mut steps) = ([first; 2], 0);
    let (decay_steps, decay_rate) = (|| options.get("decay_steps"), || options.get("decay_rate"));
    let then: Box<dyn Schedule> = match identifier(serialized) {
        "ExponentialDecay" => Box::new(
            ExponentialDecay::new(first, decay_steps()?, decay_rate()?).staircase(staircase),
        ),
        "InverseTimeDecay" => Box::new(
            InverseTimeDecay::new(first, decay_steps()?, decay_rate()?).staircase(staircase),
        ),
        "PolynomialDecay" => Box::new(
            PolynomialDecay::new(first, decay_steps()?, options.get("end_learning_rate")?)
                .power(options.or("power", 1.0)?)
                .cycle(options.flag("cycle")?),
        ),
        "CosineDecay" => {
            if let Some(target) = options.get("warmup_target")? {
                (rates[1], steps) = (target, options.or("warmup_steps", 0)?);
            }
            Box::new(CosineDecay::new(rates[1], decay_steps()?).alpha(options.or("alpha", 0.0)?))
        }
        "CosineDecayRestarts" => Box::new(
            CosineDecayRestarts::new(first, options.get("first_decay_steps")?)
                .t_mul(options.or("t_mul", 2.0)?)
                .m_mul(options.or("m_mul", 1.0)?)
                .alpha(options.or("alpha", 0.0)?),
        ),
        "PiecewiseConstantDecay" => {
            let (ends, values): (Vec<u64>, Vec<f64>) =
                (options.get("boundaries")?, options.get("values")?);
            ensure!(values.len() == ends.len() + 1, Damaged, "a schedule lacks a rate");
            Box::new(PiecewiseConstantDecay::new(
                values[0],
                ends.into_iter().zip(values[1..].iter().copied()),
            ))
        }
        other => {
            bail!(Unsupported, "the schedule {other:?} is not supported; give a learning rate")
        }
    };
    Ok(Ramp { rates, steps, then })
}
