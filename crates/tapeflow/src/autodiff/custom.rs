//! Replacing the derivative of a piece of a program.

use std::fmt;

use super::recorder::{Recorder, for_each_recording};
use crate::error::{ensure, error};
use crate::nest::{Leaf, leaves, rebuild, slots};
use crate::op::{Backward, Gradients, Keep, Op, Origin, Several, Upstream, apply_many};
use crate::{Nest, Result, Tensor, TensorSpec};

/// Runs `forward` on `inputs`, and has tapes differentiate it with the function that it returns.
///
/// `forward` receives `inputs` with each variable read, and returns its outputs and a backward
/// function. That maps the outputs' gradients to one gradient for each input, which may be `None`.
/// Higher derivatives differentiate the backward function, with whatever it has captured.
///
/// Whatever needs a gradient must be among `inputs`. It is an error if the outputs depend on any
/// other watched tensor or variable, since its gradient would be lost.
///
/// ```
/// use tapeflow::{self as tf, Tensor};
///
/// // Rounds on the way forward, and lets the gradient straight through.
/// fn quantize(x: &Tensor) -> tf::Result<Tensor> {
///     tf::custom_gradient(x, |x| Ok((tf::round(x), |dy: Tensor| Ok(dy))))
/// }
///
/// let x = tf::Variable::new(2.4)?;
/// let tape = tf::GradientTape::new();
/// let y = tf::square(quantize(&x.value())?);
///
/// assert_eq!(tape.gradient(&y, &x)?.scalar::<f64>()?, 4.0);
/// # Ok::<(), tf::Error>(())
/// ```
#[track_caller]
pub fn custom_gradient<I, O, B, G>(
    inputs: I,
    forward: impl FnOnce(I::Of<Tensor>) -> Result<(O, B)>,
) -> Result<O>
where
    I: Nest,
    O: Nest<Of<Tensor> = O> + Send + Sync + 'static,
    B: Fn(O) -> Result<G> + Send + Sync + 'static,
    G: Nest,
{
    let mut values = Vec::new();
    for leaf in leaves(&inputs) {
        values.push(leaf.read());
    }
    let mut starts = Vec::new();
    for_each_recording(|recorder| {
        starts.push((recorder.clone(), recorder.log.borrow().node_count()))
    });

    let (outputs, backward) = forward(rebuild(&inputs, values.iter().cloned()))?;

    let results: Vec<Tensor> = leaves(&outputs).into_iter().map(Leaf::read).collect();
    if starts.iter().any(|(recorder, start)| captures(recorder, *start, &values, &results)) {
        let error = error!(
            NoGradient,
            "the function uses a watched tensor or variable that is not among its inputs, whose \
             gradient would be lost; pass it in, or wrap it in `stop_gradient`"
        );
        return Err(error.here(CustomGradient::NAME));
    }

    // Only the structure is kept, so that the tape does not hold the outputs.
    let structure = outputs.map_leaves(&mut |_| crate::constant(false));
    let backward = Box::new(move |dy: Vec<Tensor>| {
        let gradients = backward(rebuild(&structure, dy))?;
        Ok(slots(&gradients).into_iter().map(|slot| slot.map(Leaf::read)).collect())
    });
    let op = CustomGradient { outputs: results.len(), backward };
    let results = apply_many(op, results.into_iter().chain(values).collect::<Vec<_>>())?;
    Ok(rebuild(&outputs, results))
}

/// Whether `outputs` depend on something that the tape follows, other than through `inputs`. The
/// nodes from `start` on were made in between.
fn captures(recorder: &Recorder, start: usize, inputs: &[Tensor], outputs: &[Tensor]) -> bool {
    let log = recorder.log.borrow();
    let node = |tensor: &Tensor| log.node(tensor.id());
    let inputs: Vec<_> = inputs.iter().filter_map(node).collect();
    let mut captured = false;
    log.walk_back(outputs.iter().filter_map(node), |node, has_record| {
        let is_inside = node >= start && has_record;
        captured |= !is_inside && !inputs.contains(&node);
        is_inside
    });
    captured
}

/// Takes the function's outputs and then its inputs, and gives the outputs.
struct CustomGradient {
    outputs: usize,
    backward: Box<BackwardFunction>,
}

type BackwardFunction = dyn Fn(Vec<Tensor>) -> Result<Vec<Option<Tensor>>> + Send + Sync;

impl CustomGradient {
    const NAME: &str = "CustomGradient";
}

impl Op for CustomGradient {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        inputs[..self.outputs].iter().map(|output| output.spec().cloned()).collect()
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(inputs[..self.outputs].iter().cloned().collect())
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::NOTHING
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        let dy = dy.all();
        let gradients = Origin::scope(None, || (self.backward)(dy))?;
        let (given, count) = (gradients.len(), op.input_count() - self.outputs);
        ensure!(
            given == count,
            InvalidArgument,
            "the backward function gave {given} gradients for {count} inputs"
        );
        for (index, gradient) in gradients.iter().enumerate() {
            if let Some(gradient) = gradient {
                let input = op.input_spec(self.outputs + index);
                input.check_fit(gradient.spec()?, format_args!("the gradient of input {index}"))?;
            }
        }
        Ok(std::iter::repeat_n(None, self.outputs).chain(gradients).collect())
    }
}

impl fmt::Debug for CustomGradient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAME)
    }
}
