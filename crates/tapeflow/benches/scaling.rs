//! How the cost of a training step grows with a table's rows and with the batch.

use std::time::{Duration, Instant};

use peak_alloc::PeakAlloc;
use tapeflow::nn::{self, Padding};
use tapeflow::optimizers::{Optimizer, Sgd};
use tapeflow::{self as tf, DType, GradientTape, Result, Tensor, Variable};

#[global_allocator]
static ALLOCATOR: PeakAlloc = PeakAlloc;

type Traced = tf::Function<'static, Tensor, Tensor>;
/// A step and its input.
type Problem = (Traced, Tensor);

fn noise(dims: &[usize]) -> Tensor {
    tf::random::stateless_normal(dims, [1, 2], 0, 0.1, DType::F32)
}

fn descending<const N: usize>(
    shapes: [&[usize]; N],
    predict: fn(Tensor, &[Variable]) -> Tensor,
) -> Result<Traced> {
    let weights =
        shapes.iter().map(|dims| Variable::new(noise(dims))).collect::<Result<Vec<_>>>()?;
    let sgd = Sgd::new(&weights, 1e-3)?;
    Ok(tf::function(move |x| {
        let tape = GradientTape::new();
        let loss = tf::reduce_mean(tf::square(predict(x, &weights)), ..);
        sgd.apply(&tape.gradient(&loss, &weights)?).map(|()| loss)
    }))
}

fn embedding(rows: usize) -> Result<Problem> {
    let step = descending([&[rows, 64]], |ids, table| tf::gather(&table[0], ids, 0))?;
    Ok((step, tf::random::stateless_uniform([256], [1, 2], 0, rows, DType::I64)))
}

fn dense(batch: usize) -> Result<Problem> {
    let step = descending([&[784, 512], &[512, 512], &[512, 10]], |x, weights| {
        weights.iter().fold(x, |x, weight| tf::tanh(tf::matmul(x, weight)))
    })?;
    Ok((step, noise(&[batch, 784])))
}

fn convolutional(batch: usize) -> Result<Problem> {
    let step = descending([&[3, 3, 1, 32], &[3, 3, 32, 64]], |x, filters| {
        filters.iter().fold(x, |x, filters| {
            let maps = nn::relu(nn::conv2d(x, filters, [1, 1], Padding::Same));
            nn::max_pool2d(maps, [2, 2], [2, 2], Padding::Valid)
        })
    })?;
    Ok((step, noise(&[batch, 28, 28, 1])))
}

/// The median milliseconds of a step, and the peak megabytes of the process.
fn measure(build: fn(usize) -> Result<Problem>, size: usize) -> Result<[f64; 2]> {
    tf::config::release_cached_memory();
    ALLOCATOR.reset_peak_usage();
    let ((step, x), start, mut times) = (build(size)?, Instant::now(), Vec::new());
    while times.len() < 5 || start.elapsed() < Duration::from_secs(1) {
        let before = Instant::now();
        step.call(x.clone())?.scalar::<f32>()?;
        times.push(before.elapsed().as_secs_f64() * 1e3);
    }
    times.sort_by(f64::total_cmp);
    Ok([times[times.len() / 2], ALLOCATOR.peak_usage_as_mb().into()])
}

fn main() -> Result<()> {
    println!("| Step | Mode | Sizes | Milliseconds | Ratio | Peak MB | Ratio |");
    println!("|---|---|---|---|--:|---|--:|");
    let cases: [(_, fn(_) -> _, _); 3] = [
        ("embedding", embedding, [1000, 1_000_000]),
        ("dense", dense, [128, 1280]),
        ("convolutional", convolutional, [128, 1280]),
    ];
    for (name, build, [small, large]) in cases {
        let both = || Ok::<_, tf::Error>([measure(build, small)?, measure(build, large)?]);
        for (mode, [a, b]) in [("eager", tf::run_functions_eagerly(both)?), ("traced", both()?)] {
            let [time, memory] =
                [0, 1].map(|i| format!("{:.3}, {:.3} | {:.2}", a[i], b[i], b[i] / a[i]));
            println!("| {name} | {mode} | {small}, {large} | {time} | {memory} |");
        }
    }
    Ok(())
}
