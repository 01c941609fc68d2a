//! The kernels that one GPU has loaded, and the arguments of a launch.

use std::any::{Any, TypeId};
use std::hash::{BuildHasher, Hash};
use std::sync::{Mutex, OnceLock, PoisonError, RwLock};

use hashbrown::{DefaultHashBuilder, HashTable};
use smallvec::SmallVec;
use ulpine_kernel::ir::Type;
use ulpine_kernel::{BuildError, DType, Element, Kernel, Target};

use super::gpu::{Function, Gpu, Grid, RawStream};
use crate::Result;
use crate::error::ensure;

/// The compile-time choices of a kernel. Equal values build equal kernels, so each is compiled once.
///
/// Sizes, strides and scalars belong in [`Args`], or every new shape would be compiled afresh.
pub trait KernelSpec: Clone + Eq + Hash + Send + Sync + 'static {
    /// Records the kernel for `target`.
    fn build(&self, target: &'static Target) -> Result<Kernel, BuildError>;
}

/// The arguments of a launch, in the order in which the kernel declared its parameters.
#[derive(Debug, Default)]
pub struct Args {
    bits: SmallVec<[u64; 64]>,
    /// `None` for a pointer.
    dtypes: SmallVec<[Option<DType>; 64]>,
}

// A derived one would copy the entries one at a time.
impl Clone for Args {
    fn clone(&self) -> Args {
        Args { bits: SmallVec::from_slice(&self.bits), dtypes: SmallVec::from_slice(&self.dtypes) }
    }
}

impl Args {
    /// No arguments yet.
    pub fn new() -> Args {
        Args::default()
    }

    /// Adds a device address.
    pub fn pointer(&mut self, address: u64) -> &mut Args {
        self.bits.push(address);
        self.dtypes.push(None);
        self
    }

    /// Adds a scalar.
    pub fn value<T: Element>(&mut self, value: T) -> &mut Args {
        self.value_of(T::DTYPE, value.bits())
    }

    /// Adds a scalar of a type chosen at run time, from its bits extended with zeros.
    pub fn value_of(&mut self, dtype: DType, bits: u64) -> &mut Args {
        self.bits.push(bits);
        self.dtypes.push(Some(dtype));
        self
    }

    /// How many have been added.
    pub(crate) fn count(&self) -> usize {
        self.bits.len()
    }

    /// Adds to the bits of the argument of this number.
    pub(crate) fn add_to(&mut self, number: usize, bits: u64) {
        self.bits[number] = self.bits[number].wrapping_add(bits);
    }
}

pub(crate) struct Loaded {
    name: &'static str,
    params: Vec<Option<DType>>,
    function: Box<dyn Function>,
}

impl Loaded {
    /// # Safety
    /// As for [`Function::launch`].
    pub(crate) unsafe fn launch(&self, target: &Target, grid: Grid, args: &Args, stream: RawStream) -> Result<()> {
        let Loaded { name, params, function } = self;
        ensure!(
            args.dtypes[..] == params[..],
            Type,
            "kernel `{name}` got ({}); expected ({})",
            signature(&args.dtypes),
            signature(params)
        );
        ensure!(
            grid.blocks <= Grid::MAX_BLOCKS
                && (1..=target.cluster_blocks).contains(&grid.cluster)
                && grid.blocks.is_multiple_of(grid.cluster.into()),
            Value,
            "kernel `{name}` got {grid:?}; expected at most {} blocks, in whole clusters of at most {}",
            Grid::MAX_BLOCKS,
            target.cluster_blocks
        );
        // SAFETY: the caller's promise.
        unsafe { function.launch(grid, &args.bits, stream) }
    }
}

fn signature(dtypes: &[Option<DType>]) -> String {
    dtypes.iter().map(|dtype| dtype.map_or("pointer", DType::name)).collect::<Vec<_>>().join(", ")
}

/// A kernel's place in the cache. Threads that want it while it is being compiled wait for that one compile.
#[derive(Default)]
struct Slot {
    loaded: OnceLock<Loaded>,
    compiling: Mutex<()>,
}

struct Entry {
    hash: u64,
    spec: Box<dyn Any + Send + Sync>,
    slot: &'static Slot,
}

/// Kernels are never unloaded, because a captured graph may still launch them.
#[derive(Default)]
pub(super) struct KernelCache {
    hasher: DefaultHashBuilder,
    entries: RwLock<HashTable<Entry>>,
}

impl KernelCache {
    pub(super) fn get<K: KernelSpec>(&self, gpu: &dyn Gpu, spec: &K) -> Result<&'static Loaded> {
        let slot = self.slot(spec);
        if let Some(loaded) = slot.loaded.get() {
            return Ok(loaded);
        }
        let _compiling = slot.compiling.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(loaded) = slot.loaded.get() {
            return Ok(loaded);
        }
        let kernel = spec.build(gpu.info().target)?;
        let params = kernel.params.iter().map(|param| match kernel.type_of(param.register) {
            Type::Scalar(dtype) => Some(dtype),
            Type::Pointer(..) => None,
        });
        let loaded = Loaded { name: kernel.name, params: params.collect(), function: gpu.load(kernel)? };
        Ok(slot.loaded.get_or_init(|| loaded))
    }

    fn slot<K: KernelSpec>(&self, spec: &K) -> &'static Slot {
        let hash = self.hasher.hash_one((TypeId::of::<K>(), spec));
        let matches = |entry: &Entry| entry.spec.downcast_ref() == Some(spec);
        if let Some(entry) = self.entries.read().unwrap_or_else(PoisonError::into_inner).find(hash, matches) {
            return entry.slot;
        }
        let mut entries = self.entries.write().unwrap_or_else(PoisonError::into_inner);
        let new = || Entry { hash, spec: Box::new(spec.clone()), slot: Box::leak(Box::default()) };
        entries.entry(hash, matches, |entry| entry.hash).or_insert_with(new).get().slot
    }
}
