//! The candle peer: `candle-peer time|check WORKLOAD...`. Run it through `peers.py`.

use std::time::{Duration, Instant};

use candle_core::{Device, Result, Tensor, Var, bail};
use candle_nn::{AdamW, Optimizer, ParamsAdamW, loss};

type Step = Box<dyn FnMut() -> Result<f32>>;
/// A kernel and its bias.
type Layer = [Var; 2];

/// SplitMix64, and the parameters that have been drawn from it.
#[derive(Default)]
struct Source {
    state: u64,
    parameters: Vec<Var>,
}

impl Source {
    fn bits(&mut self) -> u32 {
        self.state = self.state.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let z = (self.state ^ self.state >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let z = (z ^ z >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        ((z ^ z >> 31) >> 40) as u32
    }

    fn uniform(&mut self, dims: &[usize], scale: f64) -> Result<Tensor> {
        let next = |_| ((f64::from(self.bits()) / f64::from(1 << 23) - 1.0) * scale) as f32;
        Tensor::from_vec((0..dims.iter().product()).map(next).collect(), dims, &Device::Cpu)
    }

    fn labels(&mut self, count: usize) -> Result<Tensor> {
        Tensor::from_vec((0..count).map(|_| self.bits() % 10).collect(), count, &Device::Cpu)
    }

    /// A convolution's kernel is drawn as HWIO, and kept as OIHW.
    fn layer(&mut self, dims: &[usize]) -> Result<Layer> {
        let (&outputs, inputs) = dims.split_last().expect("a kernel has axes");
        let mut kernel =
            self.uniform(dims, (3.0 / inputs.iter().product::<usize>() as f64).sqrt())?;
        if dims.len() == 4 {
            kernel = kernel.permute((3, 2, 0, 1))?.contiguous()?;
        }
        let layer =
            [Var::from_tensor(&kernel)?, Var::zeros(outputs, kernel.dtype(), &Device::Cpu)?];
        self.parameters.extend(layer.clone());
        Ok(layer)
    }

    fn stack(&mut self, widths: &[usize]) -> Result<Vec<Layer>> {
        widths.windows(2).map(|dims| self.layer(dims)).collect()
    }

    fn training(self, loss: impl Fn() -> Result<Tensor> + 'static) -> Result<Step> {
        let settings = ParamsAdamW { weight_decay: 0.0, ..Default::default() };
        let mut adam = AdamW::new(self.parameters, settings)?;
        Ok(Box::new(move || {
            let loss = loss()?;
            adam.backward_step(&loss)?;
            loss.to_scalar()
        }))
    }
}

fn stack(
    x: &Tensor,
    layers: &[Layer],
    activation: fn(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let dense = |x: &Tensor, [kernel, bias]: &Layer| x.matmul(kernel)?.broadcast_add(bias);
    layers[1..].iter().try_fold(dense(x, &layers[0])?, |x, layer| dense(&activation(&x)?, layer))
}

fn build(workload: &str) -> Result<Step> {
    let mut source = Source::default();
    match workload {
        "scalar" => {
            let [start, a, b] = [0.5f32, 0.999, 0.001].map(|value| Var::new(value, &Device::Cpu));
            let (start, a, b) = (start?, a?, b?);
            Ok(Box::new(move || {
                let x = (0..333).try_fold((*start).clone(), |x, _| x.sin()?.mul(&a)?.add(&b))?;
                x.sin()?.backward()?.get(&a).expect("the result depends on `a`").to_scalar()
            }))
        }
        "tiny" => {
            let layers = source.stack(&[8, 32, 32, 1])?;
            let (x, y) = (source.uniform(&[32, 8], 1.0)?, source.uniform(&[32, 1], 1.0)?);
            source.training(move || loss::mse(&stack(&x, &layers, Tensor::tanh)?, &y))
        }
        "mlp" => {
            let layers = source.stack(&[784, 512, 512, 10])?;
            let (x, labels) = (source.uniform(&[128, 784], 1.0)?, source.labels(128)?);
            source
                .training(move || loss::cross_entropy(&stack(&x, &layers, Tensor::relu)?, &labels))
        }
        "cnn" => {
            let convolutions = [source.layer(&[3, 3, 1, 32])?, source.layer(&[3, 3, 32, 64])?];
            let head = source.stack(&[3136, 128, 10])?;
            let (images, labels) = (source.uniform(&[128, 1, 28, 28], 1.0)?, source.labels(128)?);
            source.training(move || {
                let x = convolutions.iter().try_fold(images.clone(), |x, [kernel, bias]| {
                    let bias = bias.reshape(((), 1, 1))?;
                    x.conv2d(kernel, 1, 1, 1, 1)?.broadcast_add(&bias)?.relu()?.max_pool2d(2)
                })?;
                let x = x.permute((0, 2, 3, 1))?.flatten_from(1)?;
                loss::cross_entropy(&stack(&x, &head, Tensor::relu)?, &labels)
            })
        }
        other => bail!("there is no workload {other:?}"),
    }
}

/// The milliseconds of each step, sorted.
fn time(step: &mut Step, least_steps: usize, least_time: Duration) -> Result<Vec<f64>> {
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < least_steps || start.elapsed() < least_time {
        let before = Instant::now();
        step()?;
        times.push(before.elapsed().as_secs_f64() * 1e3);
    }
    times.sort_by(f64::total_cmp);
    Ok(times)
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let checks = arguments.next().is_some_and(|mode| mode == "check");
    for workload in arguments {
        let mut step = build(&workload)?;
        let fields = if checks {
            format!(r#""values": {:?}"#, [step()?, step()?, step()?])
        } else {
            time(&mut step, 3, Duration::from_millis(300))?;
            let times = time(&mut step, 5, Duration::from_millis(1500))?;
            let (median, least, steps) = (times[times.len() / 2], times[0], times.len());
            format!(r#""median_ms": {median:.4}, "min_ms": {least:.4}, "steps": {steps}"#)
        };
        println!(r#"{{"peer": "candle", "workload": "{workload}", {fields}}}"#);
    }
    Ok(())
}
