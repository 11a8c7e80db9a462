//! The workloads, written as a user would write them.

use std::f64::consts::PI;
use std::sync::Arc;

use tapeflow::nn::{self, Mask, Padding};
use tapeflow::optimizers::{Adam, Optimizer};
use tapeflow::{self as tf, DType, GradientTape, Result, Tensor, Variable, s};

use crate::source::{Affine, Source};

/// Does one step, and gives its checked value.
pub(crate) type Step = Box<dyn Fn() -> Result<f32>>;

pub(crate) struct Iteration {
    pub(crate) step: Step,
    /// The loss and its gradients with no optimizer: with the tape in the traced function, and then
    /// around it.
    pub(crate) gradients: Option<[Step; 2]>,
}

impl Iteration {
    fn new(
        inputs: Vec<Tensor>,
        body: impl Fn(Vec<Tensor>) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Self> {
        let function = tf::function(body);
        Ok(Self {
            step: Box::new(move || function.call(inputs.clone())?.scalar()),
            gradients: None,
        })
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Workload {
    pub(crate) name: &'static str,
    pub(crate) build: fn() -> Result<Iteration>,
    /// The values of the first three steps, as TensorFlow gives them.
    pub(crate) reference: [f32; 3],
}

const fn workload(
    name: &'static str,
    build: fn() -> Result<Iteration>,
    reference: [f32; 3],
) -> Workload {
    Workload { name, build, reference }
}

pub(crate) const WORKLOADS: [Workload; 17] = [
    workload("scalar", scalar, [10.6098; 3]),
    workload("tiny", tiny, [0.598945, 0.566652, 0.536161]),
    workload("mlp", || mlp(128, 512), [2.30169, 1.80597, 1.40643]),
    workload("cnn", || cnn(128, [32, 64], 128), [2.42747, 3.39975, 2.70092]),
    workload("lstm", || lstm(32, 128), [0.381868, 0.35753, 0.334402]),
    workload("gpt", || gpt(8, 128, 128), [6.10797, 5.6107, 5.23849]),
    workload("pinn", || pinn(2048, 64), [0.0659447, 0.0203146, 0.0413953]),
    workload("matmul", || matmul(1024), [-16.027; 3]),
    workload("mlp-awkward", || mlp(100, 200), [2.3582, 2.0647, 1.81444]),
    workload("cnn-awkward", || cnn(100, [20, 50], 200), [2.4091, 2.65412, 2.30886]),
    workload("lstm-awkward", || lstm(100, 200), [0.368112, 0.35206, 0.336853]),
    workload("gpt-awkward", || gpt(7, 100, 200), [6.05554, 5.32908, 4.71752]),
    workload("pinn-awkward", || pinn(100, 200), [0.0502956, 1.83367, 0.133669]),
    workload("matmul-large", || matmul(4096), [5.83286; 3]),
    workload("mlp-large", || mlp(4096, 4096), [2.33466, 12.5009, 10.62]),
    workload("cnn-large", || cnn(512, [128, 256], 1024), [2.53572, 19.5551, 12.1323]),
    workload("gpt-large", || gpt(16, 512, 512), [6.03316, 6.07041, 5.72659]),
];

/// The step that lowers `loss` by Adam, always on the same two inputs.
fn training(
    source: Source,
    inputs: [Tensor; 2],
    loss: impl Fn([Tensor; 2]) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Iteration> {
    let parameters = source.parameters;
    let adam = Adam::new(&parameters, 1e-3)?.epsilon(1e-8);
    let adam = tf::distribute::Strategy::current().optimizer(&parameters, adam)?;
    let loss = Arc::new(loss);
    let gradients = Some(gradient_steps(&parameters, &inputs, &loss));
    let iteration = Iteration::new(inputs.into(), move |inputs| {
        let tape = GradientTape::new();
        let loss = loss([0, 1].map(|index| inputs[index].clone()))?;
        adam.apply(&tape.gradient(&loss, &parameters)?)?;
        Ok(loss)
    })?;
    Ok(Iteration { gradients, ..iteration })
}

fn gradient_steps(
    parameters: &[Variable],
    inputs: &[Tensor; 2],
    loss: &Arc<impl Fn([Tensor; 2]) -> Result<Tensor> + Send + Sync + 'static>,
) -> [Step; 2] {
    let differentiated = |loss: &dyn Fn() -> Result<Tensor>, parameters: &[Variable]| {
        let tape = GradientTape::new();
        let loss = loss()?;
        Ok((tape.gradient(&loss, parameters)?, loss))
    };
    let own = || (parameters.to_vec(), inputs.clone(), loss.clone());
    let (parameters, inputs, loss) = own();
    let whole =
        tf::function(move |x: [Tensor; 2]| differentiated(&|| loss(x.clone()), &parameters));
    let inside = move || whole.call(inputs.clone())?.1.scalar();

    let (parameters, inputs, loss) = own();
    let forward = tf::function(move |x| loss(x));
    let around = move || differentiated(&|| forward.call(inputs.clone()), &parameters)?.1.scalar();
    [Box::new(inside), Box::new(around)]
}

fn dense(x: Tensor, layer: &Affine) -> Tensor {
    tf::matmul(x, &layer.weight) + &layer.bias
}

fn stack(x: Tensor, layers: &[Affine], activation: fn(Tensor) -> Tensor) -> Tensor {
    layers[1..].iter().fold(dense(x, &layers[0]), |x, layer| dense(activation(x), layer))
}

fn mean_square(x: Tensor) -> Result<Tensor> {
    Ok(tf::reduce_mean(tf::square(x), ..))
}

fn cross_entropy(labels: Tensor, logits: Tensor) -> Result<Tensor> {
    Ok(tf::reduce_mean(nn::sparse_softmax_cross_entropy_with_logits(labels, logits), ..))
}

fn scalar() -> Result<Iteration> {
    let (start, a, b) =
        (Variable::new(0.5f32)?, Variable::new(0.999f32)?, Variable::new(0.001f32)?);
    Iteration::new(Vec::new(), move |_| {
        let tape = GradientTape::new();
        let x = (0..333).fold(start.value(), |x, _| tf::sin(x) * &a + &b);
        let (of_start, of_a, of_b) = tape.gradient(tf::sin(x), (&start, &a, &b))?;
        // All three are used, so that a compiler cannot drop two of them.
        Ok(tf::stack([of_start, of_a, of_b], 0).slice(s![1]))
    })
}

fn tiny() -> Result<Iteration> {
    let mut source = Source::default();
    let layers = source.stack(&[8, 32, 32, 1])?;
    let inputs = [source.uniform(&[32, 8])?, source.uniform(&[32, 1])?];
    training(source, inputs, move |[x, y]| mean_square(stack(x, &layers, tf::tanh) - y))
}

fn mlp(batch: usize, width: usize) -> Result<Iteration> {
    let mut source = Source::default();
    let layers = source.stack(&[784, width, width, 10])?;
    let inputs = [source.uniform(&[batch, 784])?, source.integers(10, &[batch])?];
    training(source, inputs, move |[x, labels]| cross_entropy(labels, stack(x, &layers, nn::relu)))
}

fn cnn(batch: usize, [first, second]: [usize; 2], width: usize) -> Result<Iteration> {
    let mut source = Source::default();
    let convolutions = [source.layer(&[3, 3, 1, first])?, source.layer(&[3, 3, first, second])?];
    let head = source.stack(&[7 * 7 * second, width, 10])?;
    let inputs = [source.uniform(&[batch, 28, 28, 1])?, source.integers(10, &[batch])?];
    training(source, inputs, move |[mut x, labels]| {
        for layer in &convolutions {
            let maps = nn::relu(nn::conv2d(x, &layer.weight, [1, 1], Padding::Same) + &layer.bias);
            x = nn::max_pool2d(maps, [2, 2], [2, 2], Padding::Valid);
        }
        cross_entropy(labels, stack(tf::reshape(x, [batch, 7 * 7 * second]), &head, nn::relu))
    })
}

fn lstm(batch: usize, width: usize) -> Result<Iteration> {
    let mut source = Source::default();
    let (cell, head) = (source.layer(&[32 + width, 4 * width])?, source.layer(&[width, 1])?);
    let inputs = [source.uniform(&[64, batch, 32])?, source.uniform(&[batch, 1])?];
    training(source, inputs, move |[xs, y]| {
        let mut h = tf::zeros([batch, width], DType::F32);
        let mut c = h.clone();
        for x in tf::unstack(xs, 64, 0) {
            let gates = tf::split(dense(tf::concat([x, h], 1), &cell), 4, 1);
            c = tf::sigmoid(&gates[1]) * c + tf::sigmoid(&gates[0]) * tf::tanh(&gates[2]);
            h = tf::sigmoid(&gates[3]) * tf::tanh(&c);
        }
        mean_square(dense(h, &head) - y)
    })
}

fn gpt(batch: usize, length: usize, width: usize) -> Result<Iteration> {
    struct Block {
        attention_norm: Affine,
        qkv: Affine,
        mix: Affine,
        mlp_norm: Affine,
        mlp: Vec<Affine>,
    }
    let norm = |x: &Tensor, layer: &Affine| nn::layer_norm(x, &layer.weight, &layer.bias, 1e-5);

    let mut source = Source::default();
    let (embedding, position) = (source.table(&[256, width])?, source.table(&[length, width])?);
    let block = |_| {
        Ok(Block {
            attention_norm: source.norm(width)?,
            qkv: source.layer(&[width, 3 * width])?,
            mix: source.layer(&[width, width])?,
            mlp_norm: source.norm(width)?,
            mlp: source.stack(&[width, 4 * width, width])?,
        })
    };
    let blocks = (0..4).map(block).collect::<Result<Vec<_>>>()?;
    let (last_norm, head) = (source.norm(width)?, source.layer(&[width, 256])?);
    let inputs = [source.integers(256, &[batch, length])?, source.integers(256, &[batch, length])?];

    training(source, inputs, move |[tokens, targets]| {
        let mut x = tf::gather(&embedding, tokens, 0) + &position;
        for block in &blocks {
            let qkv = dense(norm(&x, &block.attention_norm), &block.qkv);
            let qkv = tf::reshape(qkv, [batch, length, 3, 4, width / 4]);
            let qkv = tf::unstack(tf::transpose(qkv, [2, 0, 3, 1, 4]), 3, 0);
            let heads = nn::attention(&qkv[0], &qkv[1], &qkv[2], Mask::Causal);
            let heads = tf::reshape(tf::transpose(heads, [0, 2, 1, 3]), [batch, length, width]);
            x = dense(heads, &block.mix) + x;
            x = stack(norm(&x, &block.mlp_norm), &block.mlp, nn::gelu) + x;
        }
        cross_entropy(targets, dense(norm(&x, &last_norm), &head))
    })
}

fn pinn(batch: usize, width: usize) -> Result<Iteration> {
    let mut source = Source::default();
    let layers = source.stack(&[2, width, width, width, 1])?;
    let inputs = [source.uniform(&[batch, 1])?, source.uniform(&[batch, 1])?];
    training(source, inputs, move |[x, t]| {
        let [outer, inner] = [(); 2].map(|()| GradientTape::new().watch_accessed_variables(false));
        outer.watch(&x);
        inner.watch((&x, &t));
        let u = stack(tf::concat([&x, &t], 1), &layers, tf::tanh);
        let (u_x, u_t) = inner.gradient(&u, (&x, &t))?;
        let u_xx = outer.gradient(&u_x, &x)?;
        mean_square(u_t + u * u_x - 0.01 / PI * u_xx)
    })
}

fn matmul(size: usize) -> Result<Iteration> {
    let mut source = Source::default();
    let (a, b) = (source.uniform(&[size, size])?, source.uniform(&[size, size])?);
    Iteration::new(vec![a, b], |x| Ok(tf::matmul(&x[0], &x[1]).slice(s![0, 0])))
}
