//! Each optimizer and each option, against Keras's weights after seven steps.

use tapeflow_tests::scratch;
use tf::optimizers::schedules::ExponentialDecay;
use tf::optimizers::*;
use tf::{Checkpoint, TensorSpec};

use crate::answers::{assert_stored, stored};
use crate::prelude::*;

const STEPS: usize = 7;

/// A case's weights and optimizer.
struct Run<O> {
    weights: Vec<Variable>,
    optimizer: O,
    overflows: bool,
}

impl<O: Optimizer> Run<O> {
    fn new(case: &str, make: impl Fn(&[Variable]) -> Result<O>) -> Result<Self> {
        let is_constrained = matches!(case, "constraint" | "all_options");
        let weight = |(name, value)| {
            let builder = Variable::builder(value).name(name);
            match name {
                "kernel" if is_constrained => {
                    builder.constraint(|w| &w / (tf::norm(&w, tf::keep_dims(0)) + 1e-7)).build()
                }
                "bias" if is_constrained => builder.constraint(tf::nn::relu).build(),
                _ => builder.build(),
            }
        };
        let names = ["kernel", "bias", "tall", "cube", "embeddings"].into_iter();
        let weights = names.zip(stored("descent", "w")).map(weight).collect::<Result<Vec<_>>>()?;
        let overflows = matches!(case, "dynamic_loss_scale" | "all_options");
        Ok(Self { optimizer: make(&weights)?, weights, overflows })
    }

    fn gradients(&self, step: usize) -> Vec<Tensor> {
        let mut gradients: Vec<_> =
            stored("descent", "x").iter().map(|x| x.slice(s![step])).collect();
        if self.overflows && step == 3 {
            gradients[1] *= f64::INFINITY;
        }
        gradients
    }

    fn apply(&self, gradients: Vec<Tensor>) -> Result<()> {
        let scale = self.optimizer.scale_loss(&c(1));
        self.optimizer.apply(&gradients.iter().map(|x| x * &scale).collect::<Vec<_>>())
    }

    fn results(&self) -> Result<Vec<Tensor>> {
        let mut results: Vec<_> = self.weights.iter().map(Variable::value).collect();
        self.optimizer.finalize()?;
        results.extend([self.weights[0].value(), self.optimizer.scale_loss(&c(1))]);
        Ok(results)
    }
}

/// Holds eager steps against Keras's. The same bits must then come of steps in a trace that knows no
/// size, which start from a checkpoint of the third.
fn check<O: Optimizer>(case: &str, make: impl Fn(&[Variable]) -> Result<O>) -> Result<()> {
    let (eager, resumed, folder) = (Run::new(case, &make)?, Run::new(case, &make)?, scratch());
    let path = folder.path().join("third");
    for step in 0..STEPS {
        if step == 3 {
            Checkpoint::of((&eager.weights, &eager.optimizer)).write(&path)?;
        }
        eager.apply(eager.gradients(step))?;
    }
    let expected = eager.results()?;
    assert_stored(&format!("descent_{case}"), "y", &expected)?;

    Checkpoint::of((&resumed.weights, &resumed.optimizer)).restore(&path)?;
    let any_size = |x: &Tensor| TensorSpec::new(x.dtype(), vec![-1; x.rank().unwrap()]);
    let traced = tf::function(|gradients| resumed.apply(gradients))
        .input_signature(resumed.gradients(0).iter().map(any_size));
    (3..STEPS).try_for_each(|step| traced.call(resumed.gradients(step)))?;
    for (found, expected) in resumed.results()?.iter().zip(expected) {
        assert_eq!(found.to_vec::<f32>()?, expected.to_vec::<f32>()?, "{case}");
    }
    Ok(())
}

#[test]
fn sgd_and_lion_match_keras() -> Result<()> {
    check("sgd", |w| Sgd::new(w, 0.1))?;
    check("sgd_momentum", |w| Ok(Sgd::new(w, 0.1)?.momentum(0.8)))?;
    check("sgd_nesterov", |w| Ok(Sgd::new(w, 0.1)?.momentum(0.8).nesterov(true)))?;
    check("lion", |w| Lion::new(w, 0.05))?;
    check("lion_options", |w| Ok(Lion::new(w, 0.05)?.beta_1(0.6).beta_2(0.4).weight_decay(0.3)))
}

#[test]
fn adam_and_its_relatives_match_keras() -> Result<()> {
    macro_rules! check_adam {
        ($case:literal, $kind:ident $(, $option:ident = $value:expr)*) => {
            check($case, |w| $kind::new(w, 0.05))?;
            check(concat!($case, "_options"), |w| {
                Ok($kind::new(w, 0.05)?.beta_1(0.7).beta_2(0.5).epsilon(0.1) $(.$option($value))*)
            })?;
        };
    }
    check_adam!("adam", Adam, amsgrad = true);
    check_adam!("adamw", AdamW, amsgrad = true, weight_decay = 0.3);
    check_adam!("adamax", Adamax);
    check_adam!("nadam", Nadam);
    check_adam!("lamb", Lamb, weight_decay = 0.3);
    check_adam!("schedule_free", ScheduleFreeAdamW, warmup_steps = 3, weight_decay = 0.3);
    Ok(())
}

#[test]
fn the_adaptive_optimizers_match_keras() -> Result<()> {
    check("rmsprop", |w| RmsProp::new(w, 0.05))?;
    check("rmsprop_options", |w| {
        Ok(RmsProp::new(w, 0.05)?.rho(0.7).momentum(0.5).epsilon(0.1).centered(true))
    })?;
    check("adagrad", |w| Adagrad::new(w, 0.1))?;
    check("adagrad_options", |w| {
        Ok(Adagrad::new(w, 0.1)?.initial_accumulator_value(2.0).epsilon(0.1))
    })?;
    check("adadelta", |w| Adadelta::new(w, 1.0))?;
    check("adadelta_options", |w| Ok(Adadelta::new(w, 0.5)?.rho(0.7).epsilon(0.1)))?;
    check("ftrl", |w| Ftrl::new(w, 0.1))?;
    check("ftrl_options", |w| {
        let ftrl = Ftrl::new(w, 0.5)?.learning_rate_power(-0.7).initial_accumulator_value(0.5);
        let ftrl = ftrl.l1_regularization_strength(0.3).l2_regularization_strength(0.2);
        Ok(ftrl.l2_shrinkage_regularization_strength(0.1).beta(0.4))
    })
}

#[test]
fn the_optimizers_of_matrices_match_keras() -> Result<()> {
    check("adafactor", |w| Adafactor::new(w, 0.05))?;
    check("adafactor_options", |w| {
        let adafactor = Adafactor::new(w, 0.5)?.beta_2_decay(-0.5).clip_threshold(0.8);
        Ok(adafactor.epsilon_1(0.1).epsilon_2(0.6))
    })?;
    check("muon", |w| Muon::new(w, 0.05))?;
    check("muon_options", |w| {
        let muon =
            Muon::new(w, 0.05)?.momentum(0.6).nesterov(false).rms_rate(None).weight_decay(0.3);
        let muon = muon.ns_steps(3).muon_a(1.875).muon_b(-1.25).muon_c(0.375);
        let muon = muon.exclude_layers(vec![w[0].clone()]).exclude_embeddings(false);
        Ok(muon
            .adam_beta_1(0.7)
            .adam_beta_2(0.5)
            .epsilon(0.1)
            .adam_weight_decay(0.1)
            .adam_lr_ratio(0.5))
    })
}

#[test]
fn the_common_options_match_keras() -> Result<()> {
    let check = |case, options: fn(Descent, &[Variable]) -> Descent| {
        check(case, |w| Ok(options(Adam::new(w, 0.1)?.epsilon(0.1).into_dyn(), w)))
    };
    fn falling(adam: Descent) -> Descent {
        adam.schedule(ExponentialDecay::new(0.1, 4, 0.3))
    }
    check("decay_exclusions", |adam, w| {
        adam.exclude_from_weight_decay(&(&w[1], &w[3])).weight_decay(0.5)
    })?;
    check("clip_value", |adam, _| adam.clip_value(0.3))?;
    check("clip_norm", |adam, _| adam.clip_norm(1.5))?;
    check("global_clip_norm", |adam, _| adam.global_clip_norm(4.0))?;
    check("accumulation", |adam, _| falling(adam).gradient_accumulation_steps(3))?;
    check("ema", |adam, _| adam.use_ema(true))?;
    check("ema_overwrite", |adam, _| {
        adam.use_ema(true).ema_momentum(0.6).ema_overwrite_frequency(3)
    })?;
    check("loss_scale", |adam, _| adam.loss_scale_factor(24.0).clip_norm(1.5))?;
    check("dynamic_loss_scale", |adam, _| falling(adam).dynamic_loss_scale_from(64.0, 2))?;
    check("constraint", |adam, _| adam)?;
    check("all_options", |adam, _| {
        let adam = falling(adam).dynamic_loss_scale_from(64.0, 2).gradient_accumulation_steps(2);
        adam.global_clip_norm(1.0).weight_decay(0.5).use_ema(true).ema_momentum(0.6)
    })
}

#[derive(Debug)]
struct OwnLion {
    beta_1: f64,
    beta_2: f64,
}

impl Rule for OwnLion {
    fn slots(&self, _: &Variable) -> Vec<Slot> {
        vec![Slot::new("momentum")]
    }

    fn update(&self, step: Step, slots: &mut [Tensor]) -> Result<Tensor> {
        // The momentum is replaced before its old value is used.
        let old = slots[0].clone();
        slots[0] = self.beta_2 * &old + (1.0 - self.beta_2) * &step.gradient;
        let direction = tf::sign(self.beta_1 * old + (1.0 - self.beta_1) * step.gradient);
        Ok(step.weight - step.learning_rate * direction)
    }
}

#[test]
fn a_lion_of_ones_own_matches_keras_and_takes_the_common_options() -> Result<()> {
    check("lion_options", |w| {
        Ok(Descent::with_rule(w, 0.05, OwnLion { beta_1: 0.6, beta_2: 0.4 })?.weight_decay(0.3))
    })
}
