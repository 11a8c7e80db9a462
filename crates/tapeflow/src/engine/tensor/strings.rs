//! String tensors.
//!
//! An element is a `u32` code into a pool of strings, where 0 is the empty string. Once an op's
//! inputs share a pool, the kernels that move and zero numbers do the same for strings. A pool may
//! hold one string twice, so only an op that compares strings pays for hashing them.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Inner, Shape, Value};
use crate::engine::error::{ensure, error};
use crate::{DType, Result, Tensor, TensorSpec};

/// Strings that lie end to end. Fill one, and then make it a tensor.
#[derive(Default)]
pub(crate) struct Pool {
    bytes: Vec<u8>,
    /// Where the string of each code from 1 up ends.
    ends: Vec<usize>,
}

impl Pool {
    pub(crate) fn len(&self) -> usize {
        self.ends.len()
    }

    /// Adds `part` to the string that is being written.
    #[inline]
    pub(crate) fn write(&mut self, part: &[u8]) -> Result<()> {
        self.reserve(part.len(), 0)?;
        self.bytes.extend_from_slice(part);
        Ok(())
    }

    /// Adds `last` to the string that is being written, and ends that string.
    #[inline]
    pub(crate) fn push(&mut self, last: &[u8]) -> Result<()> {
        self.reserve(last.len(), 1)?;
        self.bytes.extend_from_slice(last);
        self.ends.push(self.bytes.len());
        Ok(())
    }

    /// Adds one string: `parts` with a `separator` between each two.
    pub(crate) fn push_joined<'a>(
        &mut self,
        parts: impl IntoIterator<Item = &'a [u8]>,
        separator: &[u8],
    ) -> Result<()> {
        for (place, part) in parts.into_iter().enumerate() {
            self.write(if place > 0 { separator } else { &[] })?;
            self.write(part)?;
        }
        self.push(&[])
    }

    /// Makes room for `count` more strings, of `bytes` in all.
    #[inline]
    pub(crate) fn reserve(&mut self, bytes: usize, count: usize) -> Result<()> {
        let has_codes = count < u32::MAX as usize - self.len();
        ensure!(has_codes, TooLarge, "a tensor holds under 2³² strings");
        let room = self.bytes.try_reserve(bytes).and_then(|()| self.ends.try_reserve(count));
        room.map_err(|_| error!(TooLarge, "there is no memory for the strings"))
    }

    /// The strings of all of `pools`, in order.
    pub(crate) fn joined(pools: Vec<Self>) -> Result<Self> {
        let mut pools = pools.into_iter();
        let mut whole = pools.next().unwrap_or_default();
        pools.try_for_each(|pool| whole.append(&pool)).map(|()| whole)
    }

    fn append(&mut self, other: &Self) -> Result<()> {
        self.reserve(other.bytes.len(), other.len())?;
        self.ends.extend(other.ends.iter().map(|end| end + self.bytes.len()));
        self.bytes.extend_from_slice(&other.bytes);
        Ok(())
    }

    /// The tensor of these strings, in order. It has as many elements as there are strings.
    pub(crate) fn into_tensor(self, shape: impl Into<Shape>) -> Result<Tensor> {
        let shape = super::holding(shape.into(), self.len())?;
        let codes =
            Tensor::build_as(&TensorSpec::of(DType::String, shape), |codes: &mut [u32]| {
                codes.iter_mut().zip(1..).for_each(|(code, next)| *code = next);
                Ok(())
            })?;
        Ok(codes.with_pool(&Arc::new(self)))
    }

    pub(crate) fn into_vector(self) -> Result<Tensor> {
        let len = self.len();
        self.into_tensor([len])
    }

    #[inline]
    fn get(&self, code: u32) -> &[u8] {
        match code as usize {
            0 => &[],
            1 => &self.bytes[..self.ends[0]],
            code => &self.bytes[self.ends[code - 2]..self.ends[code - 1]],
        }
    }

    /// Adds the strings of `tensor`, and gives its codes here, with no pool yet.
    fn absorb(&mut self, tensor: &Tensor) -> Result<Tensor> {
        let (Strings { codes, pool }, offset) = (tensor.strings()?, self.len() as u32);
        // Many elements may share a few strings, or a few may be picked from a large pool.
        let takes_whole = pool.len() <= codes.len();
        if takes_whole {
            self.append(pool)?;
        }
        Tensor::build_as(tensor.spec()?, |out: &mut [u32]| {
            for (out, &code) in out.iter_mut().zip(codes) {
                *out = match code {
                    0 => 0,
                    _ if takes_whole => offset + code,
                    _ => self.push(pool.get(code)).map(|()| self.len() as u32)?,
                };
            }
            Ok(())
        })
    }
}

/// The elements of a string tensor.
#[derive(Clone, Copy)]
pub(crate) struct Strings<'a> {
    codes: &'a [u32],
    pool: &'a Pool,
}

impl<'a> Strings<'a> {
    pub(crate) fn len(self) -> usize {
        self.codes.len()
    }

    #[inline]
    pub(crate) fn get(self, place: usize) -> &'a [u8] {
        self.pool.get(self.codes[place])
    }

    pub(crate) fn iter(self) -> impl ExactSizeIterator<Item = &'a [u8]> + Clone {
        self.codes.iter().map(move |&code| self.pool.get(code))
    }
}

pub(super) fn pack<'a>(
    strings: impl ExactSizeIterator<Item = &'a [u8]> + Clone,
    shape: Shape,
) -> Result<Tensor> {
    let mut pool = Pool::default();
    pool.reserve(strings.clone().map(<[u8]>::len).sum(), strings.len())?;
    strings.into_iter().try_for_each(|string| pool.push(string))?;
    pool.into_tensor(shape)
}

/// Gives the string tensors among `inputs` one pool, calls `run`, and gives that pool to the string
/// outputs.
pub(crate) fn with_shared_pool<R: AsMut<[Tensor]>>(
    inputs: &mut [Tensor],
    run: impl FnOnce(&mut [Tensor]) -> Result<R>,
) -> Result<R> {
    let mut pools = inputs.iter().filter_map(Tensor::pool);
    let Some(first) = pools.next() else { return run(inputs) };
    let shared = match pools.all(|other| Arc::ptr_eq(other, first)) {
        true => first.clone(),
        false => merge_pools(inputs)?,
    };
    let mut outputs = run(inputs)?;
    for output in outputs.as_mut() {
        *output = output.with_pool(&shared);
    }
    Ok(outputs)
}

/// Where nothing else uses the first input's pool, the others' strings are added to it. A loop that
/// writes one string at a time then takes linear time.
fn merge_pools(inputs: &mut [Tensor]) -> Result<Arc<Pool>> {
    let [first, rest @ ..] = inputs else { return Ok(Arc::default()) };
    let absorbed = |pool: &mut Pool, tensor: &Tensor| match tensor.pool() {
        Some(_) => pool.absorb(tensor),
        None => Ok(tensor.clone()),
    };
    let absorb_rest = |pool: &mut Pool| -> Result<Vec<_>> {
        rest.iter().map(|input| absorbed(pool, input)).collect()
    };
    let (others, pool) = match first.growable_pool() {
        Some(pool) => (absorb_rest(pool)?, first.pool().cloned().unwrap_or_default()),
        None => {
            let mut pool = Pool::default();
            let (codes, others) = (absorbed(&mut pool, first)?, absorb_rest(&mut pool)?);
            let pool = Arc::new(pool);
            *first = codes.with_pool(&pool);
            (others, pool)
        }
    };
    rest.iter_mut().zip(others).for_each(|(input, codes)| *input = codes.with_pool(&pool));
    Ok(pool)
}

/// The string tensors among `inputs`, as bare codes that are equal just where the strings are.
pub(crate) fn comparable(inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let mut seen = HashMap::<&[u8], u32, foldhash::fast::RandomState>::default();
    // Where all are compared with one string, the others need not be told from each other.
    let only = inputs.iter().find_map(|input| input.strings().ok().filter(|own| own.len() == 1));
    let only = only.map(|own| own.get(0)).filter(|_| inputs.len() == 2);
    let mut recoded = inputs.to_vec();
    for (input, recoded) in inputs.iter().zip(&mut recoded) {
        let Ok(strings) = input.strings() else { continue };
        *recoded = Tensor::build_as(input.spec()?, |codes: &mut [u32]| {
            for (code, string) in codes.iter_mut().zip(strings.iter()) {
                let next = seen.len() as u32;
                *code = match only {
                    Some(only) => u32::from(string == only),
                    None => *seen.entry(string).or_insert(next),
                };
            }
            Ok(())
        })?;
    }
    Ok(recoded)
}

impl Tensor {
    pub(super) fn pool(&self) -> Option<&Arc<Pool>> {
        match &self.inner.value {
            Value::Dense(_, pool) => pool.as_ref(),
            _ => None,
        }
    }

    /// The pool, unless it is shared, or has grown to hold far more strings than this tensor uses.
    fn growable_pool(&mut self) -> Option<&mut Pool> {
        let most = 2 * self.inner.spec.shape.len()?;
        let Value::Dense(_, Some(pool)) = Inner::unshared_value(&mut self.inner)? else {
            return None;
        };
        Arc::get_mut(pool).filter(|pool| pool.len() <= most)
    }

    /// Gives bare codes their pool, and leaves any other tensor as it is.
    fn with_pool(&self, pool: &Arc<Pool>) -> Self {
        match &self.inner.value {
            Value::Dense(codes, None) if self.dtype() == DType::String => {
                Self::new(self.inner.spec.clone(), Value::Dense(codes.clone(), Some(pool.clone())))
            }
            _ => self.clone(),
        }
    }

    pub(crate) fn strings(&self) -> Result<Strings<'_>> {
        static NONE: Pool = Pool { bytes: Vec::new(), ends: Vec::new() };
        self.spec()?.dtype.same_as(DType::String)?;
        Ok(Strings { codes: self.values()?, pool: self.pool().map_or(&NONE, |pool| pool) })
    }

    /// The one string of a tensor that has only one.
    pub(crate) fn string(&self) -> Result<&[u8]> {
        let strings = self.strings()?;
        ensure!(strings.len() == 1, Shape, "expected one string, found {}", self.spec()?);
        Ok(strings.get(0))
    }

    /// A scalar string of any bytes.
    pub(crate) fn of_string(string: &[u8]) -> Self {
        Self::or_failed(DType::String, pack([string].into_iter(), Shape::SCALAR))
    }
}
