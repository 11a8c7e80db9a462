use tapeflow_kernels::descent::{Rule, Update, squared_norm};

use crate::{Dice, assert_close, use_three_threads};

/// What a weight loses, by the textbook formula. `slots` are in the kernel's order.
fn loss(rule: Rule, rate: f64, t: i32, g: f64, slots: &mut [f64; 3]) -> f64 {
    let mut blend = |slot: usize, kept: f64, added: f64| {
        slots[slot] = kept * slots[slot] + added;
        slots[slot]
    };
    match rule {
        Rule::Sgd { momentum, nesterov: false } => blend(0, momentum, rate * g),
        Rule::Sgd { momentum, nesterov: true } => {
            momentum * blend(0, momentum, rate * g) + rate * g
        }
        Rule::Adam { beta_1, beta_2, epsilon, amsgrad } => {
            let (m, v) =
                (blend(0, beta_1, (1.0 - beta_1) * g), blend(1, beta_2, (1.0 - beta_2) * g * g));
            slots[2] = if amsgrad { slots[2].max(v) } else { v };
            rate * (1.0 - beta_2.powi(t)).sqrt() / (1.0 - beta_1.powi(t)) * m
                / (slots[2].sqrt() + epsilon)
        }
        Rule::RmsProp { rho, momentum, epsilon, centered } => {
            let square = blend(0, rho, (1.0 - rho) * g * g);
            let mean = if centered { blend(1, rho, (1.0 - rho) * g) } else { 0.0 };
            blend(2, momentum, rate * g / (square - mean * mean + epsilon).sqrt())
        }
        Rule::Adagrad { epsilon } => rate * g / (blend(0, 1.0, g * g) + epsilon).sqrt(),
    }
}

#[test]
fn fused_updates_match_the_formulas() {
    use_three_threads();
    let (mut dice, len, epsilon) = (Dice(12), 13_001, 1e-3);
    let adam = |amsgrad| Rule::Adam { beta_1: 0.75, beta_2: 0.5, epsilon, amsgrad };
    let rms_prop = |centered, momentum| Rule::RmsProp { rho: 0.8, momentum, epsilon, centered };
    for rule in [
        Rule::Sgd { momentum: 0.0, nesterov: false },
        Rule::Sgd { momentum: 0.9, nesterov: false },
        Rule::Sgd { momentum: 0.9, nesterov: true },
        adam(false),
        adam(true),
        rms_prop(false, 0.0),
        rms_prop(false, 0.5),
        rms_prop(true, 0.0),
        rms_prop(true, 0.5),
        Rule::Adagrad { epsilon },
    ] {
        let (mut weights, mut slots) = (dice.fractions(len), [0; 3].map(|_| vec![0.0; len]));
        let mut exact: Vec<(f64, [f64; 3])> =
            weights.iter().map(|&w| (w.into(), [0.0; 3])).collect();
        for number in 1..4 {
            let gradient = dice.fractions(len);
            let step = Update {
                rule,
                number,
                learning_rate: 0.1,
                weight_decay: 0.2,
                gradient_scale: 0.5,
                gradient_limit: 0.7,
            };
            step.apply(&gradient, &mut weights, slots.each_mut().map(|slot| &mut slot[..]));
            for ((weight, slots), &g) in exact.iter_mut().zip(&gradient) {
                let g = (f64::from(g) * 0.5).clamp(-0.7, 0.7);
                *weight = *weight * 0.98 - loss(rule, 0.1, number as i32, g, slots);
            }
        }
        assert_close(&weights, &exact.iter().map(|pair| pair.0).collect::<Vec<_>>(), 1e-6);
    }
}

#[test]
fn a_squared_norm_does_not_overflow() {
    assert_eq!(squared_norm(&vec![2f32.powi(100); 2051]), 2051.0 * 2f64.powi(200));
}
