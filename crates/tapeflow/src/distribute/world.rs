//! The ranks together, and how they pass tensors.

use std::any::Any;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::rc::Rc;

use super::borrowing::Borrowing;
use super::strategy::Strategy;
use crate::engine::context;
use crate::engine::error::{bail, ensure, error};
use crate::engine::ops::convert;
use crate::engine::variable::{Replicas, replicas};
use crate::{DType, Error, ErrorKind, Result, Tensor, TensorSpec};

/// MPI counts elements in an `i32`, so a long message is sent in pieces of this many bytes.
const PIECE: usize = 1 << 30;

/// The MPI calls that every collective is made of. A call that fails ends the job.
pub(super) trait Link {
    fn strategy(&self) -> Strategy;

    /// Fills `all` with the bytes of each rank in turn. `lens` says how many each rank has.
    fn gather(&self, own: &[u8], lens: &[i32], all: &mut [u8]);

    /// Adds numbers of `F32`, `F64` or `I64`.
    fn sum(&self, dtype: DType, own: &[u8], total: &mut [u8]);

    /// Gives every rank the bytes of rank 0.
    fn broadcast(&self, bytes: &mut [u8]);
}

/// A job of several ranks.
pub(super) struct World {
    pub(super) link: Box<dyn Link>,
    pub(super) borrowing: Borrowing,
}

/// A hash that is the same on every rank, since all run one program.
pub(super) fn fingerprint(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

impl World {
    pub(super) fn current() -> Option<Rc<Self>> {
        (replicas()? as Rc<dyn Any>).downcast().ok()
    }

    /// Runs `body` as a rank of `world`, or as a lone one.
    pub(super) fn scope<R>(world: Option<Rc<Self>>, body: impl FnOnce() -> R) -> R {
        let strategy = world.as_ref().map_or(Strategy::ALONE, |world| world.strategy());
        let replicas = world.map(|world| world as Rc<dyn Replicas>);
        context::holding(|stacks| &stacks.replicas, replicas, || strategy.scope(body))
    }

    /// The world in which a collective of `strategy`, which has several ranks, is to run.
    pub(super) fn of(strategy: Strategy) -> Result<Rc<Self>> {
        Self::current().filter(|world| world.strategy() == strategy).ok_or_else(|| {
            error!(
                InvalidArgument,
                "a collective belongs on the thread that is in `distribute::run`, \
                 and outside `alone`"
            )
        })
    }

    pub(super) fn strategy(&self) -> Strategy {
        self.link.strategy()
    }

    /// Starts a collective. It fails on all ranks unless all have the same `purpose`, line by line.
    /// Otherwise it returns each rank's `words`.
    ///
    /// This message always has one size, so ranks that are out of step still understand it.
    pub(super) fn meet(&self, purpose: &[String], words: [u64; 2]) -> Result<Vec<[u64; 2]>> {
        let all = self.exchange([fingerprint(purpose), words[0], words[1]]);
        let Some(other) = all.iter().position(|theirs| theirs[0] != all[0][0]) else {
            return Ok(all.into_iter().map(|[_, words @ ..]| words).collect());
        };
        let texts = self.gather_bytes(purpose.join("\n").as_bytes())?;
        let [first, second] = [0, other].map(|rank| String::from_utf8_lossy(&texts[rank]));
        let (mut first, mut second) = (first.lines(), second.lines());
        let pairs = std::iter::from_fn(|| Some((first.next(), second.next())));
        let differing = pairs.take_while(|pair| *pair != (None, None)).find(|(a, b)| a != b);
        let [first, second] = <[_; 2]>::from(differing.unwrap_or_default())
            .map(|line| line.unwrap_or("nothing more"));
        bail!(
            InvalidArgument,
            "the ranks differ: rank 0 has {first}, where rank {other} has {second}"
        )
    }

    fn exchange(&self, own: [u64; 3]) -> Vec<[u64; 3]> {
        let mut all = vec![[0; 3]; self.strategy().size];
        let lens = vec![size_of_val(&own) as i32; all.len()];
        self.link.gather(bytemuck::bytes_of(&own), &lens, bytemuck::cast_slice_mut(&mut all));
        all
    }

    /// Each rank's `count` of items, and the bytes of its part of a message with `width` bytes to
    /// an item.
    fn lens(&self, count: usize, width: usize) -> Result<(Vec<usize>, Vec<i32>)> {
        let counts: Vec<_> =
            self.exchange([count as u64, 0, 0]).iter().map(|words| words[0] as usize).collect();
        let total = counts.iter().sum::<usize>().saturating_mul(width);
        ensure!(
            i32::try_from(total).is_ok(),
            TooLarge,
            "the ranks can gather at most 2 GiB at once"
        );
        let lens = counts.iter().map(|count| (count * width) as i32).collect();
        Ok((counts, lens))
    }

    pub(super) fn gather_bytes(&self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let (counts, lens) = self.lens(own.len(), 1)?;
        let mut all = vec![0; counts.iter().sum()];
        self.link.gather(own, &lens, &mut all);
        let mut all = all.into_iter();
        Ok(counts.into_iter().map(|count| all.by_ref().take(count).collect()).collect())
    }

    /// The rows of each rank's `x` in turn.
    pub(super) fn gather_rows(&self, x: &Tensor) -> Result<Tensor> {
        let dims = x.dims()?;
        let (counts, lens) =
            self.lens(dims[0], dims[1..].iter().product::<usize>() * x.dtype().width())?;
        let mut all = Tensor::uninit(&TensorSpec::of(
            x.dtype(),
            x.shape()?.with_size(0, Some(counts.iter().sum())),
        ))?;
        self.link.gather(x.bytes()?, &lens, all.bytes_mut()?);
        Ok(all)
    }

    /// The sum of each rank's `x`, which holds numbers.
    pub(super) fn sum(&self, x: &Tensor) -> Result<Tensor> {
        let wide =
            convert(x, if x.dtype().is_integer() { DType::I64 } else { x.dtype().computed_as() })?;
        let mut total = Tensor::uninit(wide.spec()?)?;
        for (own, total) in wide.bytes()?.chunks(PIECE).zip(total.bytes_mut()?.chunks_mut(PIECE)) {
            self.link.sum(wide.dtype().real(), own, total);
        }
        convert(&total, x.dtype())
    }

    /// Rank 0's `x`.
    pub(super) fn first(&self, x: &Tensor) -> Result<Tensor> {
        if x.dtype() == DType::String {
            let first =
                |text: &[u8]| Ok(Box::<[u8]>::from(self.gather_bytes(text)?.swap_remove(0)));
            let texts =
                x.to_vec::<Box<[u8]>>()?.iter().map(|text| first(text)).collect::<Result<_>>()?;
            return Tensor::from_vec(texts, x.dims()?);
        }
        let mut first = Tensor::from_bytes(x.spec()?.clone(), x.bytes()?)?;
        first.bytes_mut()?.chunks_mut(PIECE).for_each(|piece| self.link.broadcast(piece));
        Ok(first)
    }
}

/// The `purpose`, for [`World::meet`], of work that rank 0 does for all ranks.
fn for_all(work_name: &str) -> [String; 1] {
    [format!("{work_name} (which every rank calls, or one inside `alone`)")]
}

/// Has rank 0 alone do `work`, while the others wait to hear how it went.
pub(crate) fn on_chief(work_name: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    use ErrorKind::{InvalidArgument, Io, NotFound, TooLarge, Unsupported};
    /// The kinds of error that a write can give. The other ranks get the same kind as rank 0, so
    /// that they act alike.
    const KINDS: [ErrorKind; 5] = [Io, InvalidArgument, NotFound, TooLarge, Unsupported];
    let Some(world) = World::current() else { return work() };
    let purpose = for_all(work_name);
    // Meeting first keeps a rank from finding files of a later step than its own.
    world.meet(&purpose, [0; 2])?;
    let done = if world.strategy().is_chief() { World::scope(None, work) } else { Ok(()) };
    let outcome = done
        .as_ref()
        .err()
        .map(|error| KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0));
    let [has_failed, kind] =
        world.meet(&purpose, [outcome.is_some().into(), outcome.unwrap_or(0) as u64])?[0];
    if has_failed == 0 {
        return Ok(());
    }
    let message = done.as_ref().err().map(|error| format!("{error:#}")).unwrap_or_default();
    let message = world.gather_bytes(message.as_bytes())?.swap_remove(0);
    done.and(Err(Error::new(
        KINDS[kind as usize],
        format!("on rank 0: {}", String::from_utf8_lossy(&message)),
    )))
}

/// Rank 0's `number`, as the first step of the work called `work_name`.
pub(crate) fn chiefs_number(work_name: &str, number: i64) -> Result<i64> {
    let Some(world) = World::current() else { return Ok(number) };
    Ok(world.meet(&for_all(work_name), [number as u64, 0])?[0][0] as i64)
}

/// Fails unless every rank has the same `fact`.
pub(crate) fn agree_on(fact: impl FnOnce() -> String) -> Result<()> {
    World::current().map_or(Ok(()), |world| world.meet(&[fact()], [0; 2]).map(drop))
}
