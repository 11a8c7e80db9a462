//! Taking a cell over the steps of a batch of sequences.

use crate::engine::error::ensure;
use crate::engine::ops::cast::widen;
use crate::engine::ops::require::require_like;
use crate::neural::layers::checks::mask_over;
use crate::neural::layers::{Layer, Mode};
use crate::{Dim, IntoTensor, Result, Tensor, concat, expand_dims, reverse, s, scan, select};
use crate::{stack, transpose, unstack, zeros, zeros_like};

/// A known number of steps is unrolled, up to this many. More would make too large a graph.
const MAX_UNROLLED: usize = 4096;

/// The choices of a recurrent layer's [`run`](super::LSTM::run).
#[derive(Debug, Clone, Default)]
pub struct RecurrentOptions {
    pub(crate) initial_state: Option<Vec<Tensor>>,
    pub(crate) mask: Option<Tensor>,
    pub(crate) go_backwards: Option<bool>,
    pub(crate) is_training: bool,
}

impl RecurrentOptions {
    /// The options with which a layer is run as a [`Layer`].
    pub(super) fn of_layer(mask: Option<Tensor>, mode: Mode) -> Self {
        Self { mask, ..Self::default().mode(mode) }
    }

    /// The state before the first step, as [`Recurred::state`] has it. By default, zeros.
    pub fn initial_state(self, state: Vec<Tensor>) -> Self {
        Self { initial_state: Some(state), ..self }
    }

    /// Flags of shape `[batch, steps]`. A step that is false keeps the state and repeats the last
    /// output. Its input may hold anything, and reaches no gradient.
    pub fn mask(self, mask: impl IntoTensor) -> Self {
        Self { mask: Some(mask.into_tensor()), ..self }
    }

    /// Whether to take the steps from the last. The outputs are in the order in which they are
    /// made. By default, as the layer was built.
    pub fn go_backwards(self, go_backwards: bool) -> Self {
        Self { go_backwards: Some(go_backwards), ..self }
    }

    /// In training, the layer's dropout applies. By default, inference.
    pub fn mode(self, mode: Mode) -> Self {
        Self { is_training: mode == Mode::Training, ..self }
    }
}

/// What a recurrent layer makes of a batch of sequences.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Recurred {
    /// The output of every step, `[batch, steps, units]`.
    pub sequences: Tensor,
    /// The state after the last step: the output, and for an LSTM then its cells, each
    /// `[batch, units]`.
    pub state: Vec<Tensor>,
}

/// One of the built-in recurrent layers, which [`Bidirectional`](super::Bidirectional) can run both
/// ways.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a recurrent layer",
    label = "expected a `SimpleRNN`, a `GRU` or an `LSTM`"
)]
pub trait Recurrent: Layer + sealed::Recur {}

pub(super) mod sealed {
    use super::{Recurred, RecurrentOptions, Result, Tensor};

    pub trait Recur {
        fn recur(&self, x: Tensor, options: RecurrentOptions) -> Result<Recurred>;

        fn returns_sequences(&self) -> bool;

        fn dtype(&self) -> crate::DType;
    }
}

/// A batch of sequences that has been checked, with its steps in the order in which they are taken.
/// Half precision is widened, since a small change to a state would be rounded away at each step.
pub(crate) struct Sequences {
    /// `[batch, steps, features]`, with zeros at the steps that are masked.
    pub(super) inputs: Tensor,
    /// `[batch, steps, 1]`.
    pub(crate) mask: Option<Tensor>,
    /// The state before the first step.
    pub(super) state: Vec<Tensor>,
}

impl Sequences {
    /// The state has `parts` tensors of `units`.
    pub(crate) fn new(
        inputs: Tensor,
        parts: usize,
        units: Dim,
        options: RecurrentOptions,
    ) -> Result<Self> {
        inputs.shape()?.of_rank::<3>("sequences of shape [batch, steps, features]")?;
        let blank = zeros([inputs.dim(0), units], inputs.dtype());
        let state = match options.initial_state {
            None => vec![widen(blank); parts],
            Some(state) => {
                let given = state.len();
                ensure!(
                    given == parts,
                    InvalidArgument,
                    "the state has {parts} tensors, not {given}"
                );
                let checked = |part| require_like(part, &blank, "the state").map(widen);
                state.into_iter().map(checked).collect::<Result<_>>()?
            }
        };
        let mask = options.mask.map(|mask| mask_over(mask, &inputs)).transpose()?;
        // A masked step's gradient is 0, which a NaN in its input would still turn into NaN.
        let inputs = mask.iter().fold(inputs, |inputs, mask| select(mask, inputs, 0));
        let turned = |x: Tensor| if options.go_backwards == Some(true) { reverse(x, 1) } else { x };
        Ok(Self { inputs: widen(turned(inputs)), mask: mask.map(turned), state })
    }

    /// Runs `step` on the state and on each step of what `project` makes of the inputs.
    pub(crate) fn recur(
        self,
        project: impl FnOnce(&Tensor) -> Tensor,
        step: impl Fn(Tensor, &[Tensor]) -> Vec<Tensor>,
    ) -> Result<Recurred> {
        let (inputs, mask) = (project(&self.inputs), self.mask);
        // The loop carries the last output too, for masked steps to repeat. It starts as zeros.
        let advance = |(state, last): (Vec<Tensor>, Tensor),
                       (input, is_real): (Tensor, Option<Tensor>)| {
            let next = step(input, &state);
            let choose = |new: &Tensor, old: Tensor| {
                is_real.as_ref().map_or(new.clone(), |is_real| select(is_real, new, old))
            };
            Ok((
                next.iter().zip(state).map(|(new, old)| choose(new, old)).collect(),
                choose(&next[0], last),
            ))
        };
        let blank = zeros_like(&self.state[0]);
        let mut carried = (self.state, blank);
        if let Some(steps @ 1..=MAX_UNROLLED) = inputs.shape()?.size(1) {
            let (mut masks, mut outputs) =
                (mask.into_iter().flat_map(|mask| unstack(mask, steps, 1)), Vec::new());
            for input in unstack(inputs, steps, 1) {
                carried = advance(carried, (input, masks.next()))?;
                outputs.push(carried.1.clone());
            }
            let sequences = stack(outputs, 1);
            return sequences.check().map(|()| Recurred { sequences, state: carried.0 });
        }
        let (by_step, first) = (|x: Tensor| transpose(x, [1, 0, 2]), carried.0.clone());
        let (states, outputs) = scan(advance, (by_step(inputs), mask.map(by_step)), carried)?;
        let last =
            |(first, all): (Tensor, Tensor)| concat([expand_dims(first, 0), all], 0).slice(s![-1]);
        Ok(Recurred {
            sequences: by_step(outputs),
            state: first.into_iter().zip(states).map(last).collect(),
        })
    }
}
