//! Times a step of each optimizer alone, and of a Lion that is written here, outside the library.

use std::time::{Duration, Instant};

use tapeflow::optimizers::*;
use tapeflow::{self as tf, DType, Result, Tensor, Variable};

#[derive(Debug)]
struct OwnLion;

impl Rule for OwnLion {
    fn slots(&self, _: &Variable) -> Vec<Slot> {
        vec![Slot::new("momentum")]
    }

    fn update(&self, step: Step, slots: &mut [Tensor]) -> Result<Tensor> {
        let direction = tf::sign(0.9 * &slots[0] + 0.1 * &step.gradient);
        slots[0] = 0.99 * &slots[0] + 0.01 * step.gradient;
        Ok(step.weight - step.learning_rate * direction)
    }
}

type Make = fn(&[Variable]) -> Result<Descent>;

macro_rules! built_in {
    ($($kind:ident)*) => {
        [$((stringify!($kind), (|w| Ok($kind::new(w, 1e-4)?.into_dyn())) as Make)),*]
    };
}

/// The median microseconds of each optimizer's step on a dense network of these `widths`. They take
/// short turns, so that all meet the same noise.
fn race(widths: [usize; 4], kinds: &[(&str, Make)]) -> Result<Vec<f64>> {
    let shapes = widths.windows(2).flat_map(|pair| [pair.to_vec(), vec![pair[1]]]);
    let noise = |dims| tf::random::stateless_normal(dims, [1, 2], 0, 0.1, DType::F32);
    let gradients: Vec<_> = shapes.map(noise).collect();
    let mut contestants = Vec::new();
    for (_, make) in kinds {
        let weights = gradients.iter().map(Variable::new).collect::<Result<Vec<_>>>()?;
        contestants.push((make(&weights)?, Vec::new()));
    }
    for _ in 0..10 {
        for (optimizer, times) in &mut contestants {
            let turn = Instant::now();
            while turn.elapsed() < Duration::from_millis(10) {
                let start = Instant::now();
                optimizer.apply(&gradients)?;
                times.push(start.elapsed().as_secs_f64() * 1e6);
            }
        }
    }
    let median = |(_, mut times): (Descent, Vec<f64>)| {
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    };
    Ok(contestants.into_iter().map(median).collect())
}

fn main() -> Result<()> {
    // Only `cargo bench` passes this.
    if !std::env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let mut kinds = vec![("Lion, outside", (|w| Descent::with_rule(w, 1e-4, OwnLion)) as Make)];
    kinds.extend(built_in!(Lion Adam Sgd AdamW RmsProp Adagrad Adadelta Adamax Nadam));
    kinds.extend(built_in!(ScheduleFreeAdamW Ftrl Lamb Adafactor Muon));
    let (tiny, mlp) = (race([8, 32, 32, 1], &kinds)?, race([784, 512, 512, 10], &kinds)?);
    println!("| Optimizer | `tiny`, µs | `mlp`, µs |\n|---|--:|--:|");
    for (((name, _), tiny), mlp) in kinds.iter().zip(tiny).zip(mlp) {
        println!("| {name} | {tiny:.1} | {mlp:.0} |");
    }
    Ok(())
}
