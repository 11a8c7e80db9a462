//! The features of a batch of records, as dense, sparse and ragged tensors.

use std::collections::HashMap;

use tapeflow_formats::example::{self, Map};

use crate::data::records::Elements;
use crate::engine::device::on_host;
use crate::engine::error::{ensure, try_with_capacity};
use crate::engine::graph::trace::isolated;
use crate::engine::op::Routine;
use crate::engine::ops::strings::{in_row, in_runs, quoted, shape_of_strings};
use crate::files::from_file;
use crate::*;

/// What is wanted of one of a record's maps. The keys are inputs of the op.
#[derive(Clone)]
pub(super) struct Layout {
    sparse: Vec<DType>,
    /// A first size that is not known is padded to the longest.
    dense: Vec<TensorSpec>,
    /// The dtypes of the values and of the row splits.
    ragged: Vec<[DType; 2]>,
}

impl Layout {
    pub(super) fn new(
        sparse: Vec<DType>,
        dense: (Vec<DType>, Vec<Shape>),
        ragged: (Vec<DType>, Vec<DType>),
    ) -> Result<Self> {
        let are_paired = dense.0.len() == dense.1.len() && ragged.0.len() == ragged.1.len();
        ensure!(are_paired, Damaged, "the attributes list different numbers of features");
        for shape in &dense.1 {
            let is_known = shape.iter().skip(1).all(|size| size.is_some());
            ensure!(is_known, InvalidArgument, "a feature cannot have the shape {shape}");
            shape.check_limits()?;
        }
        ragged.1.iter().try_for_each(|dtype| dtype.require(DType::is_integer).map(drop))?;
        Ok(Self {
            sparse,
            dense: dense
                .0
                .into_iter()
                .zip(dense.1)
                .map(|(dtype, shape)| TensorSpec::of(dtype, shape))
                .collect(),
            ragged: ragged.0.into_iter().zip(ragged.1).map(Into::into).collect(),
        })
    }

    pub(super) fn sparse_count(&self) -> usize {
        self.sparse.len()
    }

    pub(super) fn dense_count(&self) -> usize {
        self.dense.len()
    }

    /// Gives `routine` the attributes that this was made from.
    pub(super) fn describe(&self, routine: Routine, prefix: &str, dense: &str) -> Routine {
        let ragged = |part: usize| self.ragged.iter().map(|both| both[part]).collect::<Vec<_>>();
        routine
            .attr(&format!("{prefix}sparse_types"), self.sparse.clone())
            .attr(dense, self.dense.iter().map(TensorSpec::dtype).collect::<Vec<_>>())
            .attr(
                &format!("{prefix}dense_shapes"),
                self.dense.iter().map(TensorSpec::shape).collect::<Vec<_>>(),
            )
            .attr(&format!("{prefix}ragged_value_types"), ragged(0))
            .attr(&format!("{prefix}ragged_split_types"), ragged(1))
    }

    /// The outputs for records of the shape `batch`. Each of a sequence's has an axis for the steps.
    fn specs(&self, batch: &Shape, has_steps: bool) -> Vec<TensorSpec> {
        let (vector, rank) =
            (|dtype| TensorSpec::new(dtype, [-1]), batch.rank() as i64 + 1 + i64::from(has_steps));
        let mut specs = vec![TensorSpec::new(DType::I64, [-1, rank]); self.sparse.len()];
        specs.extend(self.sparse.iter().copied().map(vector));
        specs.extend(self.sparse.iter().map(|_| TensorSpec::new(DType::I64, [rank])));
        specs.extend(self.dense.iter().map(|own| {
            let sizes = batch.iter().chain(has_steps.then_some(None)).chain(own.shape.iter());
            TensorSpec::of(own.dtype, sizes.collect())
        }));
        let lengths = self.dense.iter().filter(|_| has_steps);
        specs.extend(lengths.map(|_| TensorSpec::of(DType::I64, batch.clone())));
        specs.extend(self.ragged.iter().map(|both| vector(both[0])));
        let splits: Shape = [batch.len().map(|rows| rows + 1)].into_iter().collect();
        specs.extend(self.ragged.iter().map(|both| TensorSpec::of(both[1], splits.clone())));
        specs.extend(self.ragged.iter().filter(|_| has_steps).map(|both| vector(both[1])));
        specs
    }

    /// Reads the sparse, the dense and the ragged features that `keys` name.
    fn read<'a>(&self, records: &Tensor, map: Map, keys: &'a [Tensor]) -> Result<Vec<Column<'a>>> {
        let names = keys.iter().map(Tensor::strings).collect::<Result<Vec<_>>>()?;
        let counts = [self.sparse.len(), self.dense.len(), self.ragged.len()];
        ensure!(
            names.iter().map(|own| own.len()).eq(counts),
            Shape,
            "there is not a key for each feature"
        );
        let names: Vec<_> = names.into_iter().flat_map(|own| own.iter()).collect();
        let dtypes = self.sparse.iter().copied().chain(self.dense.iter().map(TensorSpec::dtype));
        let dtypes: Vec<_> = dtypes.chain(self.ragged.iter().map(|both| both[0])).collect();

        // Several outputs may come from one key.
        let slots: HashMap<_, _, foldhash::fast::RandomState> =
            names.iter().copied().zip(0..).collect();
        let sources: Vec<usize> = names.iter().map(|name| slots[name]).collect();
        let runs = in_runs(records, &|run| {
            let start = |&dtype| Ok((Elements::of(dtype)?, Counts::default()));
            let mut parts = dtypes.iter().map(start).collect::<Result<Vec<_>>>()?;
            let mut found = vec![None; names.len()];
            run.for_each(&mut |record| {
                found.fill(None);
                let note = |name, value| {
                    slots.get(name).into_iter().for_each(|&slot| found[slot] = Some(value))
                };
                example::entries(record, map, note).map_err(from_file)?;
                parts.iter_mut().enumerate().try_for_each(|(place, (elements, counts))| {
                    let read = counts.read(found[sources[place]], map, elements);
                    read.map_err(|error| of_feature(error, names[place]))
                })
            })?;
            Ok(parts)
        });
        let mut runs: Vec<_> = runs?.into_iter().map(Vec::into_iter).collect();
        names
            .iter()
            .map(|name| Column::joined(name, runs.iter_mut().flat_map(Iterator::next)))
            .collect()
    }
}

fn of_feature(error: Error, name: &[u8]) -> Error {
    error.within(format_args!("the feature {}", quoted(name)))
}

/// All that an op wants of its records.
#[derive(Clone)]
pub(super) struct Request {
    pub(super) features: Layout,
    /// Only for `SequenceExample`s.
    pub(super) lists: Option<Layout>,
}

impl Request {
    /// The inputs are the records, their names, three vectors of keys for each map, for sequences
    /// whether each dense list may be missing, and a default for each dense feature.
    pub(super) fn specs(&self, inputs: &[Tensor]) -> Result<Vec<TensorSpec>> {
        let batch = shape_of_strings(&inputs[0])?;
        ensure!(batch.rank() <= 1, Shape, "the records are a vector or a scalar, not {batch}");
        let defaults = inputs[self.first_default()..].iter().map(Tensor::dtype);
        let fit = defaults.eq(self.features.dense.iter().map(TensorSpec::dtype));
        ensure!(fit, DType, "there is not a default for each dense feature");
        let lists = self.lists.iter().flat_map(|lists| lists.specs(batch, true));
        Ok(self.features.specs(batch, false).into_iter().chain(lists).collect())
    }

    fn first_default(&self) -> usize {
        if self.lists.is_some() { 9 } else { 5 }
    }
}

pub(super) fn parse(request: &Request, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (records, defaults) = (&inputs[0], &inputs[request.first_default()..]);
    let outputs = |layout: &Layout, map: Map, keys: &[Tensor]| -> Result<Vec<Tensor>> {
        let columns = layout.read(records, map, keys)?;
        let (sparse, rest) = columns.split_at(layout.sparse.len());
        let (dense, ragged) = rest.split_at(layout.dense.len());
        let has_steps = matches!(map, Map::Sequences);
        let indices = sparse.iter().map(|own| own.coordinates(records.rank()? == 1, has_steps));
        let (mut outputs, shapes): (Vec<_>, Vec<_>) = indices.collect::<Result<_>>()?;
        outputs.extend(sparse.iter().map(|own| own.values.clone()).chain(shapes));
        for (place, (own, spec)) in dense.iter().zip(&layout.dense).enumerate() {
            outputs.push(match has_steps {
                false => own.dense(records, &spec.shape, &defaults[place])?,
                true => {
                    own.steps(records, &spec.shape, inputs[8].bytes()?.get(place) == Some(&1))?
                }
            });
        }
        for own in dense.iter().filter(|_| has_steps) {
            outputs
                .push(reshape(constant(own.counts.steps().collect::<Vec<_>>()), records.dims()?));
        }
        outputs.extend(ragged.iter().map(|own| own.values.clone()));
        let typed = || ragged.iter().map(|own| &own.counts).zip(&layout.ragged);
        outputs
            .extend(typed().filter(|_| has_steps).map(|(own, both)| splits(own.steps(), both[1])));
        outputs.extend(typed().map(|(own, both)| splits(own.lengths(), both[1])));
        Ok(outputs)
    };
    isolated(|| {
        on_host(|| {
            let features = outputs(&request.features, Map::Features, &inputs[2..5])?;
            let lists =
                request.lists.as_ref().map(|lists| outputs(lists, Map::Sequences, &inputs[5..8]));
            Ok([features, lists.transpose()?.unwrap_or_default()].concat())
        })
    })
}

fn splits(lengths: impl Iterator<Item = usize>, dtype: DType) -> Tensor {
    let mut splits = vec![0];
    lengths.for_each(|len| splits.push(splits[splits.len() - 1] + len));
    cast(constant(splits), dtype)
}

/// How many elements a feature has in each record, or at each step. `None` is no list at all.
#[derive(Default, Clone)]
struct Counts {
    elements: Vec<Option<usize>>,
    /// For a sequence, the steps of each record.
    steps: Vec<Option<usize>>,
}

impl Counts {
    fn read(&mut self, value: Option<&[u8]>, map: Map, elements: &mut Elements) -> Result<()> {
        let mut read = |feature: &[u8]| {
            let list = example::list(feature).map_err(from_file)?;
            self.elements.push(list.map(|list| elements.extend(&list)).transpose()?);
            Ok(())
        };
        if matches!(map, Map::Features) {
            return read(value.unwrap_or_default());
        }
        let steps = value.map(example::steps).transpose().map_err(from_file)?;
        self.steps.push(steps.as_ref().map(Vec::len));
        steps.into_iter().flatten().try_for_each(read)
    }

    fn lengths(&self) -> impl Iterator<Item = usize> + Clone {
        self.elements.iter().map(|len| len.unwrap_or(0))
    }

    fn steps(&self) -> impl Iterator<Item = usize> + Clone {
        self.steps.iter().map(|len| len.unwrap_or(0))
    }
}

/// One feature of all the records.
struct Column<'a> {
    name: &'a [u8],
    values: Tensor,
    counts: Counts,
}

impl<'a> Column<'a> {
    /// That of the records of all these runs.
    fn joined(name: &'a [u8], runs: impl Iterator<Item = (Elements, Counts)>) -> Result<Self> {
        let (mut values, mut counts) = (Vec::new(), Counts::default());
        for (elements, own) in runs {
            values.push(elements.into_vector()?);
            counts.elements.extend(own.elements);
            counts.steps.extend(own.steps);
        }
        let values = if values.len() == 1 { values.remove(0) } else { concat(values, 0) };
        Ok(Self { name, values, counts })
    }

    fn fault(&self, records: &Tensor, row: usize, message: String) -> Error {
        in_row(of_feature(Error::new(ErrorKind::Damaged, message), self.name), records, row)
    }

    /// The indices and the shape of its sparse form.
    fn coordinates(&self, has_batch: bool, has_steps: bool) -> Result<(Tensor, Tensor)> {
        let rank = usize::from(has_batch) + usize::from(has_steps) + 1;
        let kept = |all: [usize; 3]| {
            all.into_iter()
                .zip([has_batch, has_steps, true])
                .filter(|own| own.1)
                .map(|own| own.0 as i64)
        };
        let steps: Vec<_> = if has_steps {
            self.counts.steps().collect()
        } else {
            vec![1; self.counts.elements.len()]
        };
        let count = self.values.dims()?[0];
        let (mut lengths, mut indices) = (self.counts.lengths(), try_with_capacity(count * rank)?);
        for (row, &steps) in steps.iter().enumerate() {
            for (step, len) in lengths.by_ref().take(steps).enumerate() {
                (0..len).for_each(|place| indices.extend(kept([row, step, place])));
            }
        }
        let most = [
            steps.len(),
            steps.iter().copied().max().unwrap_or(0),
            self.counts.lengths().max().unwrap_or(0),
        ];
        Ok((Tensor::from_vec(indices, [count, rank])?, constant(kept(most).collect::<Vec<_>>())))
    }

    /// Its dense form, where a record has `shape`.
    fn dense(&self, records: &Tensor, shape: &Shape, default: &Tensor) -> Result<Tensor> {
        let mut dims: Vec<_> = shape.iter().map(|size| size.unwrap_or(1)).collect();
        let (unit, is_fixed) = (dims.iter().product::<usize>(), shape.known().is_some());
        let has_default = default.shape()?.len() == Some(if is_fixed { unit } else { 1 });
        for (row, &count) in self.counts.elements.iter().enumerate() {
            let fault = match count {
                None if is_fixed && !has_default => "a value is missing, and has no default".into(),
                Some(len) if is_fixed && len != unit => {
                    format!("expected {unit} values, found {len}")
                }
                Some(len) if !len.is_multiple_of(unit) => {
                    format!("{len} values are not rows of {unit}")
                }
                _ => continue,
            };
            return Err(self.fault(records, row, fault));
        }
        if !is_fixed {
            ensure!(
                has_default,
                Shape,
                "the padding of the feature {} is not one value",
                quoted(self.name)
            );
            dims[0] = self.counts.lengths().max().unwrap_or(0) / unit.max(1);
        }
        self.padded(self.counts.lengths(), [records.dims()?, &dims].concat(), default)
    }

    /// The dense form of a sequence, where a step has `shape`.
    fn steps(&self, records: &Tensor, shape: &Shape, may_lack: bool) -> Result<Tensor> {
        let (unit, mut lengths) = (shape.dims()?.iter().product::<usize>(), self.counts.lengths());
        for (row, steps) in self.counts.steps.iter().enumerate() {
            let wrong = lengths.by_ref().take(steps.unwrap_or(0)).find(|&len| len != unit);
            let fault = match (steps, wrong) {
                (None, _) if !may_lack => "a sequence is missing".into(),
                (_, Some(len)) => format!("expected {unit} values at each step, found {len}"),
                _ => continue,
            };
            return Err(self.fault(records, row, fault));
        }
        let dims =
            [records.dims()?, &[self.counts.steps().max().unwrap_or(0)], shape.dims()?].concat();
        self.padded(
            self.counts.steps().map(|steps| steps * unit),
            dims,
            &zeros([], self.values.dtype()),
        )
    }

    /// The values in `dims`, where each record has one of `lengths`, and after that `padding`.
    fn padded(
        &self,
        lengths: impl Iterator<Item = usize> + Clone,
        dims: Vec<usize>,
        padding: &Tensor,
    ) -> Result<Tensor> {
        let (spec, count) = (TensorSpec::new(DType::I64, &dims), self.values.dims()?[0]);
        spec.shape.check_limits()?;
        if spec.count()? == count {
            return Ok(reshape(&self.values, dims));
        }
        let (width, pads) = (spec.count()? / lengths.clone().count(), padding.spec()?.count()?);
        ensure!(pads > 0, Shape, "the feature {} has no padding", quoted(self.name));
        let places = Tensor::build_as(&spec, |places: &mut [i64]| {
            let mut start = 0;
            for (row, len) in places.chunks_mut(width).zip(lengths.clone()) {
                let source = |i: usize| if i < len { start + i } else { count + i % pads };
                row.iter_mut().enumerate().for_each(|(i, place)| *place = source(i) as i64);
                start += len;
            }
            Ok(())
        })?;
        Ok(gather(concat([self.values.clone(), reshape(padding, [-1])], 0), places, 0))
    }
}
