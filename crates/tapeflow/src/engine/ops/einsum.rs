//! Einstein summation, as diagonals, sums, transposes and matrix products.

use std::collections::BTreeMap;

use super::cast::{cast_if_needed, widen};
use super::create::iota;
use super::dims::product;
use super::join::tensors;
use crate::engine::error::ensure;
use crate::engine::op::compose;
use crate::engine::tensor::sizes_agree;
use crate::{DType, Dim, DynamicShape, IntoTensor, MatMulOptions, Result, Tensor};
use crate::{equal, expand_dims, gather, matmul_with, reduce_sum, reshape, select, transpose};

/// Multiplies `operands` element by element, lining up the axes that have the same letter in
/// `equation`, and sums over the letters that the result lacks.
///
/// `...` stands for any other axes, which broadcast. Without `->`, the result has the axes of
/// `...`, and then the letters that occur once, in alphabetical order. Operands are combined two at
/// a time, starting with the pair whose product is smallest.
///
/// ```
/// # use tapeflow as tf;
/// let x = tf::constant([[1, 2], [3, 4]]);
/// assert_eq!(tf::einsum("ij,kj->ik", [&x, &x]).to_vec::<i32>()?, [5, 11, 11, 25]);
/// assert_eq!(tf::einsum("ii", [&x]).scalar::<i32>()?, 5);
/// # Ok::<(), tf::Error>(())
/// ```
#[track_caller]
pub fn einsum(equation: &str, operands: impl IntoIterator<Item: IntoTensor>) -> Tensor {
    let operands = tensors(operands);
    let dtype = operands.first().map_or(DType::F32, Tensor::dtype);
    let result = compose("Einsum", [], |[]| {
        let (terms, result) = parse(equation, &operands)?;
        let mut terms: Vec<_> = terms.into_iter().map(Term::without_repeats).collect();
        if dtype.is_half() && has_partial_sums(&terms, &result) {
            operands.iter().try_fold(dtype, |dtype, x| dtype.same_as(x.dtype()))?;
            terms.iter_mut().for_each(|term| term.tensor = widen(term.tensor.clone()));
        }
        while let Some([first, second]) = cheapest_pair(&terms, &result) {
            let needed = needed_after([first, second], &terms, &result);
            let (b, a) = (terms.remove(second), terms.remove(first));
            terms.insert(first, Term::product(a, b, &needed));
        }
        Ok(cast_if_needed(terms.remove(0).summed(&result).spread(&result), dtype))
    });
    Tensor::or_failed(dtype, result.check().map(|()| result))
}

/// What an axis is called.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// One of the axes of `...`, counted from the last.
    Unnamed(usize),
    Letter(char),
}

struct Term {
    tensor: Tensor,
    labels: Vec<Label>,
}

/// The labels in `text`. `unnamed` maps the number of letters to the number of axes that `...`
/// stands for.
fn labels(text: &str, unnamed: impl FnOnce(usize) -> usize) -> Result<Vec<Label>> {
    let (before, after) = text.split_once("...").unwrap_or((text, ""));
    let is_valid = before.chars().chain(after.chars()).all(char::is_alphabetic);
    ensure!(is_valid, InvalidArgument, "{text:?} is not letters with at most one `...`");
    let [before, after] = [before, after].map(|part| part.chars().map(Label::Letter));
    let named = before.clone().chain(after.clone()).count();
    let count = if text.contains("...") { unnamed(named) } else { 0 };
    Ok(before.chain((0..count).rev().map(Label::Unnamed)).chain(after).collect())
}

/// The operands with their labels, and the labels of the result.
fn parse(equation: &str, operands: &[Tensor]) -> Result<(Vec<Term>, Vec<Label>)> {
    let equation: String = equation.split_whitespace().collect();
    let (left, right) = equation.split_once("->").map_or((&*equation, None), |(a, b)| (a, Some(b)));
    let (named, given) = (left.split(',').count(), operands.len());
    ensure!(named == given, InvalidArgument, "{equation:?} has {named} operands, not {given}");
    let (mut terms, mut axes) = (Vec::new(), Vec::new());
    for (text, tensor) in left.split(',').zip(operands) {
        let shape = tensor.shape()?;
        let labels = labels(text, |named| shape.rank().saturating_sub(named))?;
        ensure!(labels.len() == shape.rank(), Shape, "{text:?} does not fit shape {shape}");
        for (&label, size) in labels.iter().zip(shape.iter()) {
            if let Label::Letter(letter) = label {
                let agrees =
                    axes.iter().all(|&(other, own)| other != label || sizes_agree(own, size));
                ensure!(agrees, Shape, "the axes called {letter} differ in size");
            }
            axes.push((label, size));
        }
        terms.push(Term { tensor: tensor.clone(), labels }.agreeing_with(&terms)?);
    }
    let uses = |label: Label| axes.iter().filter(|(other, _)| *other == label).count();
    let unnamed = (0..).take_while(|&axis| uses(Label::Unnamed(axis)) > 0).count();
    let mut once: Vec<char> =
        left.chars().filter(|&letter| uses(Label::Letter(letter)) == 1).collect();
    once.sort_unstable();
    let implied = format!("...{}", String::from_iter(once));
    let result = labels(right.unwrap_or(&implied), |_| unnamed)?;
    let is_known = result.iter().all(|&label| uses(label) > 0);
    ensure!(is_known, InvalidArgument, "the result of {equation:?} has a letter of its own");
    let keeps_unnamed = unnamed == 0 || result.contains(&Label::Unnamed(0));
    ensure!(keeps_unnamed, InvalidArgument, "the result of {equation:?} lacks the `...`");
    Ok((terms, result))
}

/// The labels that the result or any term but those of `pair` has.
fn needed_after(pair: [usize; 2], terms: &[Term], result: &[Label]) -> Vec<Label> {
    let others = terms.iter().enumerate().filter(|(place, _)| !pair.contains(place));
    others.flat_map(|(_, term)| &term.labels).chain(result).copied().collect()
}

/// Whether an intermediate sum is multiplied further. Such a sum may overflow half precision even
/// though the result does not.
fn has_partial_sums(terms: &[Term], result: &[Label]) -> bool {
    let sums_alone = |a: &Term, b: &Term| {
        a.labels.iter().any(|label| !b.labels.contains(label) && !result.contains(label))
    };
    match terms {
        [a, b] => sums_alone(a, b) || sums_alone(b, a),
        _ => terms.len() > 2,
    }
}

/// The indices of the two terms whose product is smallest. Ties go to the pair that takes the least
/// work.
fn cheapest_pair(terms: &[Term], result: &[Label]) -> Option<[usize; 2]> {
    /// The size assumed for an unknown axis. Most such axes are a batch or a sequence.
    const UNKNOWN: usize = 1 << 10;

    let cost = |&pair: &[usize; 2]| {
        let mut sizes = BTreeMap::new();
        for term in pair.map(|place| &terms[place]) {
            for (label, size) in term.labels.iter().zip(term.tensor.spec_unchecked().shape.iter()) {
                let largest = sizes.entry(label).or_insert(None);
                *largest = size.max(*largest);
            }
        }
        let needed = needed_after(pair, terms, result);
        let count = |is_counted: &dyn Fn(&Label) -> bool| {
            let counted = sizes.iter().filter(|(label, _)| is_counted(label));
            counted.map(|(_, size)| size.unwrap_or(UNKNOWN)).fold(1, usize::saturating_mul)
        };
        (count(&|label| needed.contains(label)), count(&|_| true))
    };
    let pairs = (1..terms.len()).flat_map(|second| (0..second).map(move |first| [first, second]));
    if terms.len() == 2 { Some([0, 1]) } else { pairs.min_by_key(cost) }
}

/// The places of the first label that occurs twice.
fn first_repeat(labels: &[Label]) -> Option<(usize, usize)> {
    (0..labels.len()).find_map(|second| {
        Some((labels[..second].iter().position(|&label| label == labels[second])?, second))
    })
}

impl Term {
    fn labels_where(&self, is_chosen: impl Fn(&Label) -> bool) -> Vec<Label> {
        self.labels.iter().copied().filter(is_chosen).collect()
    }

    fn axes(&self, labels: &[Label]) -> Vec<usize> {
        labels.iter().filter_map(|label| self.labels.iter().position(|own| own == label)).collect()
    }

    fn sizes(&self, labels: &[Label]) -> Vec<Dim> {
        self.axes(labels).into_iter().map(|axis| self.tensor.dim(axis as isize)).collect()
    }

    fn reordered(&self, order: Vec<usize>) -> Tensor {
        if order.is_sorted() { self.tensor.clone() } else { transpose(&self.tensor, order) }
    }

    /// Requires each axis to be as long as the first axis with the same letter. Sizes that a trace
    /// does not know are checked at run time.
    fn agreeing_with(self, earlier: &[Self]) -> Result<Self> {
        let size = |(&label, own): (&Label, &Dim)| match label {
            Label::Letter(_) => {
                earlier.iter().chain([&self]).find_map(|term| term.sizes(&[label]).pop())
            }
            Label::Unnamed(_) => Some(own.clone()),
        };
        let shape = self.tensor.dynamic_shape();
        let expected: Vec<_> = self.labels.iter().zip(&*shape).filter_map(size).collect();
        let tensor = super::require::require_shape(self.tensor, &expected, "an operand")?;
        Ok(Self { tensor, ..self })
    }

    /// Takes the diagonal of the axes that share a label.
    fn without_repeats(mut self) -> Self {
        while let Some((first, second)) = first_repeat(&self.labels) {
            let others = (0..self.labels.len()).filter(|&axis| axis != first && axis != second);
            let order: Vec<_> = [first, second].into_iter().chain(others).collect();
            self.labels = order[1..].iter().map(|&axis| self.labels[axis]).collect();
            let tensor = self.reordered(order);
            let shape = tensor.dynamic_shape();
            let merged =
                [shape[0].clone() * shape[0].clone()].into_iter().chain(shape[2..].iter().cloned());
            let diagonal = iota(&shape[0]) * (shape[0].clone() + 1).to_tensor(DType::I64);
            self.tensor = gather(reshape(tensor, merged.collect::<DynamicShape>()), diagonal, 0);
        }
        self
    }

    /// Sums over the labels that are not `needed`.
    fn summed(self, needed: &[Label]) -> Self {
        let axes = self.axes(&self.labels_where(|label| !needed.contains(label)));
        let labels = self.labels_where(|label| needed.contains(label));
        Self {
            tensor: if axes.is_empty() { self.tensor } else { reduce_sum(self.tensor, axes) },
            labels,
        }
    }

    /// The term as a batch of matrices, and whether they are transposed. Leaving them transposed
    /// saves moving the elements.
    fn matrices(&self, batch: &[Label], rows: &[Label], cols: &[Label]) -> (Tensor, bool) {
        let is_transposed = self.labels == [batch, cols, rows].concat();
        let [rows, cols] = if is_transposed { [cols, rows] } else { [rows, cols] };
        let sides = [rows, cols].map(|labels| product(&self.sizes(labels)));
        let shape: DynamicShape = self.sizes(batch).into_iter().chain(sides).collect();
        (reshape(self.reordered(self.axes(&[batch, rows, cols].concat())), shape), is_transposed)
    }

    fn product(a: Self, b: Self, needed: &[Label]) -> Self {
        let a = a.summed(&[needed, &b.labels].concat());
        let b = b.summed(&[needed, &a.labels].concat());
        let batch = a.labels_where(|label| b.labels.contains(label) && needed.contains(label));
        let inner = a.labels_where(|label| b.labels.contains(label) && !needed.contains(label));
        let rows = a.labels_where(|label| !b.labels.contains(label));
        let cols = b.labels_where(|label| !a.labels.contains(label));
        let (left, flip_a) = a.matrices(&batch, &rows, &inner);
        let (right, flip_b) = b.matrices(&batch, &inner, &cols);
        let tensor = matmul_with(
            left,
            right,
            MatMulOptions::default().transpose_a(flip_a).transpose_b(flip_b),
        );
        let shared = (0..batch.len()).map(|axis| tensor.dim(axis as isize));
        let shape: DynamicShape = shared.chain(a.sizes(&rows)).chain(b.sizes(&cols)).collect();
        Self { tensor: reshape(tensor, shape), labels: [batch, rows, cols].concat() }
    }

    /// The tensor whose axes are `labels`, with zeros off the diagonal of those that repeat.
    fn spread(&self, labels: &[Label]) -> Tensor {
        let Some((first, second)) = first_repeat(labels) else {
            return self.reordered(self.axes(labels));
        };
        let fewer = self.spread(&[&labels[..second], &labels[second + 1..]].concat());
        let indices = iota(&fewer.dim(first as isize));
        let along =
            |axis: usize| (axis + 1..labels.len()).fold(indices.clone(), |x, _| expand_dims(x, -1));
        select(equal(along(first), along(second)), expand_dims(fewer, second as isize), 0)
    }
}
