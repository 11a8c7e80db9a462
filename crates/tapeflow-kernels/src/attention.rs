//! Scaled dot-product attention and its gradient, a few queries at a time.
//!
//! The scores of those queries never leave the cache, and under a causal mask those of hidden keys
//! are not computed. The gradient computes the weights again, so nothing of size `queries × keys`
//! is kept.

use std::ops::Range;

use crate::Real;
use crate::buffer::{Buffer, OutOfMemory};
use crate::gemm::{Matrix, MatrixMut, Store, gemm, tasks_for, threads_for};
use crate::parallel::{Rows, try_in_tasks};
use crate::rows::{softmax_gradient_row, softmax_row};
use crate::simd::vectorized_for;

type Result = std::result::Result<(), OutOfMemory>;

/// The sizes of one head.
#[derive(Debug, Clone, Copy)]
pub struct Attention {
    /// The number of heads, through the whole batch.
    pub heads: usize,
    /// The number of queries.
    pub queries: usize,
    /// The number of keys and of values.
    pub keys: usize,
    /// The length of a query and of a key.
    pub depth: usize,
    /// The length of a value.
    pub features: usize,
    /// Whether a query sees only the keys up to its own position.
    pub is_causal: bool,
}

/// Gives a head's queries, keys and values, by its number.
pub type Heads<'a, T> = dyn Fn(usize) -> [&'a [T]; 3] + Sync + 'a;

impl Attention {
    /// Writes `softmax(q · kᵀ / √depth) · v` for each head.
    pub fn forward<T: Real>(&self, heads: &Heads<T>, out: &mut [T]) -> Result {
        self.for_heads(out, &|head, work, out| {
            let [q, k, v] = heads(head);
            work.transpose(k, self.depth, 0);
            for rows in self.blocks() {
                let (weights, _) = self.weights(q, rows.clone(), work)?;
                let out = &mut out[rows.start * self.features..rows.end * self.features];
                self.multiply(
                    weights,
                    Matrix::new(v, weights.cols(), self.features),
                    out,
                    Store::Overwrite,
                )?;
            }
            Ok(())
        })
    }

    /// Writes the gradients of each head's queries, keys and values, given that of its output.
    pub fn backward<T: Real>(
        &self,
        heads: &Heads<T>,
        dy: &[T],
        [dq, dk, dv]: [&mut [T]; 3],
    ) -> Result {
        let Self { queries, depth, features, .. } = *self;
        self.for_heads((dq, (dk, dv)), &|head, work, (dq, (dk, dv))| {
            let [q, k, v] = heads(head);
            work.transpose(k, depth, 0);
            work.transpose(v, features, depth);
            dk.fill(T::ZERO);
            dv.fill(T::ZERO);
            for rows in self.blocks() {
                let dy = Matrix::new(
                    &dy[(head * queries + rows.start) * features..],
                    rows.len(),
                    features,
                );
                let (weights, Rest { transposed, slopes }) = self.weights(q, rows.clone(), work)?;
                let seen = weights.cols();
                self.multiply(
                    weights.transposed(),
                    dy,
                    &mut dv[..seen * features],
                    Store::Accumulate,
                )?;

                let values = Matrix::new(&transposed[depth * self.keys..], features, self.keys);
                self.multiply(dy, values.block(0..features, 0..seen), slopes, Store::Overwrite)?;
                vectorized_for::<T, _>(
                    #[inline(always)]
                    || {
                        for (index, slopes) in slopes.chunks_exact_mut(seen.max(1)).enumerate() {
                            softmax_gradient_row(weights.row(index), self.scale(), slopes);
                        }
                    },
                );

                let slopes = Matrix::new(slopes, rows.len(), seen);
                let (q, dq) =
                    (&q[rows.start * depth..], &mut dq[rows.start * depth..rows.end * depth]);
                self.multiply(slopes, Matrix::new(k, seen, depth), dq, Store::Overwrite)?;
                let q = Matrix::new(q, rows.len(), depth);
                self.multiply(slopes.transposed(), q, &mut dk[..seen * depth], Store::Accumulate)?;
            }
            Ok(())
        })
    }

    fn scale<T: Real>(&self) -> T {
        T::of(self.depth.max(1) as f64).sqrt().recip()
    }

    /// Queries in a block. Long rows take more, to repay packing the keys for each block.
    fn block_rows(&self) -> usize {
        (self.keys / 192).clamp(1, 4) * 24
    }

    fn blocks(&self) -> impl Iterator<Item = Range<usize>> {
        let starts = (0..self.queries).step_by(self.block_rows());
        starts.map(|start| start..self.queries.min(start + self.block_rows()))
    }

    /// The weights of the queries `rows` on the keys that any of them sees.
    fn weights<'w, T: Real>(
        &self,
        q: &[T],
        rows: Range<usize>,
        work: &'w mut Workspace<T>,
    ) -> std::result::Result<(Matrix<'w, T>, Rest<'w, T>), OutOfMemory> {
        let visible =
            |query: usize| if self.is_causal { self.keys.min(query + 1) } else { self.keys };
        // Whole vectors of columns cost no more than parts of them.
        let seen = visible(rows.end - 1).next_multiple_of(16).min(self.keys);
        let (weights, scores) =
            (&mut work.weights[..rows.len() * seen], &mut work.scores[..rows.len() * seen]);
        let queries = Matrix::new(&q[rows.start * self.depth..], rows.len(), self.depth);
        let keys =
            Matrix::new(work.transposed, self.depth, self.keys).block(0..self.depth, 0..seen);
        self.multiply(queries, keys, scores, Store::Overwrite)?;
        vectorized_for::<T, _>(
            #[inline(always)]
            || {
                let pairs =
                    scores.chunks_exact_mut(seen.max(1)).zip(weights.chunks_exact_mut(seen.max(1)));
                for (query, (scores, weights)) in rows.clone().zip(pairs) {
                    scores[visible(query)..].fill(T::LOWEST);
                    softmax_row(scores, self.scale(), weights);
                }
            },
        );
        Ok((
            Matrix::new(weights, rows.len(), seen),
            Rest { transposed: work.transposed, slopes: scores },
        ))
    }

    /// A lone head shares its products among the threads; several are shared whole.
    fn multiply<T: Real>(&self, a: Matrix<T>, b: Matrix<T>, c: &mut [T], store: Store) -> Result {
        if self.heads == 1 {
            return gemm(a, b, c, store);
        }
        T::multiply(a, b, MatrixMut::new(c, a.rows(), b.cols()), store);
        Ok(())
    }

    fn for_heads<T: Real, R: Rows>(&self, out: R, body: &HeadTask<T, R>) -> Result {
        let (block, width) = (self.block_rows() * self.keys, self.depth + self.features);
        let work =
            [self.heads, self.queries, self.keys, width].into_iter().fold(1, usize::saturating_mul);
        try_in_tasks(out, self.heads, tasks_for(threads_for(work)), &|heads, mut rest| {
            let mut buffer =
                Buffer::of::<T>(width.saturating_mul(self.keys).saturating_add(2 * block))?;
            let (blocks, transposed) = buffer.typed().split_at_mut(2 * block);
            let (scores, weights) = blocks.split_at_mut(block);
            let mut workspace = Workspace { keys: self.keys, transposed, scores, weights };
            for head in heads.clone() {
                let out;
                (out, rest) = rest.split(1, heads.end - head);
                body(head, &mut workspace, out)?;
            }
            Ok(())
        })
    }
}

type HeadTask<'a, T, R> = dyn Fn(usize, &mut Workspace<T>, R) -> Result + Sync + 'a;

struct Workspace<'a, T> {
    keys: usize,
    /// The keys, and then the values, with one column for each.
    transposed: &'a mut [T],
    scores: &'a mut [T],
    weights: &'a mut [T],
}

/// What a workspace has left once it holds weights.
struct Rest<'a, T> {
    transposed: &'a [T],
    slopes: &'a mut [T],
}

impl<T: Real> Workspace<'_, T> {
    /// Stores vectors of length `len` as columns, from row `first` on.
    fn transpose(&mut self, vectors: &[T], len: usize, first: usize) {
        let rows = self.transposed[first * self.keys..].chunks_exact_mut(self.keys.max(1));
        for (index, row) in rows.take(len).enumerate() {
            for (out, vector) in row.iter_mut().zip(vectors.chunks_exact(len)) {
                *out = vector[index];
            }
        }
    }
}
