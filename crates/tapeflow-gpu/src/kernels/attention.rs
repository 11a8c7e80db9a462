//! Attention, as products and a softmax. The weights are computed again for the gradient.

use crate::{Array, Element, Formula, Gpu, Matrices, Operand, Result};

impl Gpu {
    /// `softmax(q · kᵀ / √depth) · v` for each head. A `mask` has a flag for each score.
    pub fn attention(
        &self,
        [query, key, value]: &[Matrices; 3],
        mask: Option<&Operand>,
        is_causal: bool,
    ) -> Result<Array> {
        self.matmul(&self.weights(query, key, mask, is_causal)?, value)
    }

    /// The gradients of the queries, the keys and the values of each head, given the output's.
    pub fn attention_gradient(
        &self,
        [query, key, value]: &[Matrices; 3],
        dy: &Matrices,
        mask: Option<&Operand>,
        is_causal: bool,
    ) -> Result<[Array; 3]> {
        let weights = self.weights(query, key, mask, is_causal)?;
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

    fn weights(
        &self,
        query: &Matrices,
        key: &Matrices,
        mask: Option<&Operand>,
        is_causal: bool,
    ) -> Result<Matrices> {
        let (queries, keys) = (query.dims[0], key.dims[0]);
        let masked = |x: Array, expression| match mask {
            None => Ok(x),
            Some(mask) => {
                let formula =
                    Formula { arguments: &["shows", "x"], expression, result: Element::F32 };
                let len = x.len;
                self.map_one(formula, &[mask.clone(), x.into()], len)
            }
        };
        let scores = self.matmul(query, &key.clone().transposed())?;
        // A row of infinite scores would have NaN for its softmax.
        let scores = masked(scores, "select(-3.4e38, x, shows)")?;
        let weights =
            self.scaled_softmax(&scores, keys.max(1), scale(query), is_causal.then_some(queries))?;
        let weights = masked(weights, "select(0.0, x, shows)")?;
        Ok(Matrices::new(weights, query.batch.count(), [queries, keys]))
    }
}

fn scale(query: &Matrices) -> f64 {
    (query.dims[1].max(1) as f64).sqrt().recip()
}
