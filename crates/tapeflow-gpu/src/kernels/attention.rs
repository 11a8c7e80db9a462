//! Attention, as products and a softmax. The weights are computed again for the gradient.

use crate::{Array, Gpu, Matrices, Result};

impl Gpu {
    /// `softmax(q · kᵀ / √depth) · v` for each head.
    pub fn attention(&self, [query, key, value]: &[Matrices; 3], is_causal: bool) -> Result<Array> {
        self.matmul(&self.weights(query, key, is_causal)?, value)
    }

    /// The gradients of the queries, the keys and the values of each head, given the output's.
    pub fn attention_gradient(
        &self,
        [query, key, value]: &[Matrices; 3],
        dy: &Matrices,
        is_causal: bool,
    ) -> Result<[Array; 3]> {
        let weights = self.weights(query, key, is_causal)?;
        let of_weights = self.matmul(dy, &value.clone().transposed())?;
        let array =
            self.softmax_gradient(&of_weights, &weights.array, key.dims[0].max(1), scale(query))?;
        let of_scores = Matrices { array, ..weights.clone() };
        Ok([
            self.matmul(&of_scores, key)?,
            self.matmul(&of_scores.transposed(), query)?,
            self.matmul(&weights.transposed(), dy)?,
        ])
    }

    fn weights(&self, query: &Matrices, key: &Matrices, is_causal: bool) -> Result<Matrices> {
        let (queries, keys) = (query.dims[0], key.dims[0]);
        let scores = self.matmul(query, &key.clone().transposed())?;
        let weights =
            self.scaled_softmax(&scores, keys.max(1), scale(query), is_causal.then_some(queries))?;
        Ok(Matrices::new(weights, query.batch.count(), [queries, keys]))
    }
}

fn scale(query: &Matrices) -> f64 {
    (query.dims[1].max(1) as f64).sqrt().recip()
}
