//! HDF5 files, as far as Keras uses them: arrays of numbers in groups, and attributes of text.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use hdf5_pure::{AttrValue, Dataset, Datatype, File, FileBuilder, Group, GroupBuilder};

use crate::array::checked_len;
use crate::error::{ensure, error};
use crate::{Array, DataType, Elements, Error, Result};

/// What a file starts with.
pub const MAGIC: &[u8] = b"\x89HDF\r\n\x1a\n";

/// Groups may hold each other in a circle, or one group many times over.
const MAX_DEPTH: usize = 128;
const MAX_OBJECTS: usize = 1 << 18;
/// The arrays may be this many times as large as the file, which is all that deflate can gain.
const MAX_GAIN: usize = 1032;

/// A file's contents, by their paths. Those have no slash at either end, so the root's is empty.
#[derive(Default)]
pub struct Tree<'a> {
    /// The datasets.
    pub arrays: BTreeMap<String, Array<'a>>,
    /// The attributes of each group. A group that holds something need not be listed.
    pub attributes: BTreeMap<String, BTreeMap<String, Text>>,
}

/// An attribute.
pub enum Text {
    /// A string.
    One(String),
    /// A list of strings.
    List(Vec<String>),
}

/// `name` within `group`.
pub fn join(group: &str, name: &str) -> String {
    if group.is_empty() { name.to_owned() } else { format!("{group}/{name}") }
}

/// Reads all that hard links lead to. Soft and external links are passed over, and a dataset that
/// is stored outside the file is an error.
pub fn read(bytes: Vec<u8>) -> Result<Tree<'static>> {
    let room = bytes.len().saturating_mul(MAX_GAIN);
    let mut walk = Walk { tree: Tree::default(), room, objects: 0 };
    let read = || walk.group(&File::from_bytes(bytes)?.root(), "", 0);
    let failed = |_| error!(Damaged, "the HDF5 file cannot be parsed");
    catch_unwind(AssertUnwindSafe(read)).map_err(failed)?.map(|()| walk.tree)
}

struct Walk {
    tree: Tree<'static>,
    /// The bytes that further arrays may take.
    room: usize,
    objects: usize,
}

impl Walk {
    fn group(&mut self, group: &Group, path: &str, depth: usize) -> Result<()> {
        ensure!(depth <= MAX_DEPTH, TooLarge, "HDF5 groups nest more than {MAX_DEPTH} deep");
        let (datasets, groups) = (group.iter_datasets()?, group.iter_groups()?);
        self.objects += datasets.len() + groups.len();
        ensure!(self.objects <= MAX_OBJECTS, TooLarge, "an HDF5 file has at most 2¹⁸ objects");

        let attributes = group.attrs()?.into_iter().map(|(name, value)| (name, text(&value)));
        self.tree.attributes.insert(path.to_owned(), attributes.collect());
        for (name, dataset) in datasets {
            let path = join(path, &name);
            let array = self.array(&dataset).map_err(|error| error.within(format!("{path:?}")))?;
            self.tree.arrays.insert(path, array);
        }
        groups
            .into_iter()
            .try_for_each(|(name, own)| self.group(&own, &join(path, &name), depth + 1))
    }

    fn array(&mut self, dataset: &Dataset) -> Result<Array<'static>> {
        let size = |size| usize::try_from(size).unwrap_or(usize::MAX);
        let dims: Vec<_> = dataset.shape()?.into_iter().map(size).collect();
        let datatype = dataset.datatype()?;
        let stored = STORED.into_iter().find(|&(_, make)| make() == datatype);
        let dtype = match (stored, &datatype) {
            (Some((dtype, _)), _) => dtype,
            // Keras stores these as plain bytes.
            (_, Datatype::Opaque { size: 2, .. }) => DataType::BF16,
            (_, Datatype::FloatingPoint(_)) => DataType::F64,
            _ => return Err(error!(Unsupported, "the type {} is unsupported", dataset.dtype()?)),
        };
        let len = checked_len(&dims, dtype.width())?;
        let too_large = || error!(TooLarge, "shape {dims:?} is more than the file could hold");
        self.room = self.room.checked_sub(len).ok_or_else(too_large)?;
        let bytes = match (stored, dtype) {
            (None, DataType::F64) => {
                dataset.read_f64()?.into_iter().flat_map(f64::to_le_bytes).collect()
            }
            _ => dataset.read_raw()?,
        };
        ensure!(bytes.len() == len, Damaged, "{} bytes do not make shape {dims:?}", bytes.len());
        Ok(Array { dtype, dims, elements: Elements::Numbers(bytes.into()) })
    }
}

/// The types that are read and written as they lie.
const STORED: [(DataType, fn() -> Datatype); 7] = [
    (DataType::F32, hdf5_pure::make_f32_type),
    (DataType::F64, hdf5_pure::make_f64_type),
    (DataType::I8, hdf5_pure::make_i8_type),
    (DataType::I32, hdf5_pure::make_i32_type),
    (DataType::I64, hdf5_pure::make_i64_type),
    (DataType::U8, hdf5_pure::make_u8_type),
    (DataType::U32, hdf5_pure::make_u32_type),
];

/// Python writes an empty list as one of floats.
fn text(value: &AttrValue) -> Text {
    match (value.as_str(), value.as_strings()) {
        (Some(text), _) => Text::One(text.to_owned()),
        (_, texts) => Text::List(texts.unwrap_or_default().to_vec()),
    }
}

impl Text {
    /// The strings, of which there may be one.
    pub fn strings(&self) -> &[String] {
        match self {
            Self::One(text) => std::slice::from_ref(text),
            Self::List(texts) => texts,
        }
    }

    fn value(&self) -> AttrValue {
        match self {
            Self::One(text) => AttrValue::VarLenString(text.clone()),
            Self::List(texts) if texts.is_empty() => AttrValue::F64Array(Vec::new()),
            Self::List(texts) => AttrValue::VarLenStringArray(texts.clone()),
        }
    }
}

/// A group, as it is written.
#[derive(Default)]
struct Branch<'a> {
    attributes: Vec<(&'a String, &'a Text)>,
    arrays: Vec<(&'a str, &'a Array<'a>)>,
    groups: BTreeMap<&'a str, Self>,
}

impl<'a> Branch<'a> {
    fn at(&mut self, path: &'a str) -> &mut Self {
        let names = path.split('/').filter(|name| !name.is_empty());
        names.fold(self, |branch, name| branch.groups.entry(name).or_default())
    }
}

/// Gives a file or a group the contents of a branch. Their builders share no trait.
macro_rules! fill {
    ($builder:expr, $branch:expr) => {{
        for (name, text) in &$branch.attributes {
            $builder.set_attr(name, text.value());
        }
        for (name, Array { dtype, dims, elements }) in &$branch.arrays {
            let stored = STORED.into_iter().find(|(own, _)| own == dtype);
            let (Some((_, datatype)), Elements::Numbers(bytes)) = (stored, elements) else {
                return Err(error!(Unsupported, "{dtype:?} cannot be written to HDF5"));
            };
            let shape: Vec<_> = dims.iter().map(|&size| size as u64).collect();
            $builder
                .create_dataset(name)
                .with_raw_data(datatype(), bytes.to_vec(), shape.iter().product())
                .with_shape(&shape);
        }
        for (name, branch) in &$branch.groups {
            let mut group = $builder.create_group(name);
            fill_group(&mut group, branch)?;
            $builder.add_group(group.finish());
        }
    }};
}

fn fill_group(group: &mut GroupBuilder, branch: &Branch) -> Result<()> {
    fill!(group, branch);
    Ok(())
}

/// The bytes of a file that holds `tree`.
pub fn write(tree: &Tree) -> Result<Vec<u8>> {
    let (mut root, mut file) = (Branch::default(), FileBuilder::new());
    for (path, attributes) in &tree.attributes {
        root.at(path).attributes.extend(attributes);
    }
    for (path, array) in &tree.arrays {
        let (group, name) = path.rsplit_once('/').unwrap_or(("", path));
        root.at(group).arrays.push((name, array));
    }
    fill!(file, root);
    Ok(file.finish()?)
}

impl From<hdf5_pure::Error> for Error {
    fn from(error: hdf5_pure::Error) -> Self {
        error!(Damaged, "HDF5: {error}")
    }
}
