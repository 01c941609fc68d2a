//! The calls that a program has made, so that one on arrays like them goes straight to its kernels.

use std::sync::{Arc, Mutex, PoisonError};

use hashbrown::HashMap;
use smallvec::SmallVec;
use ulpine::device::Queue;
use ulpine::expr::Number;
use ulpine::{DType, Determinism, Prepared};

use crate::arrays::Memory;

/// The most calls that are remembered. Compiled kernels outlast them.
const CALLS: usize = 256;

/// A call, in two parts: what decides its checks and its kernels, and what [`Prepared::run`] takes.
pub(super) struct Description {
    class: SmallVec<[u64; 32]>,
    pub words: SmallVec<[u64; 8]>,
    /// Where the outputs start in `class`, once the arguments are all there.
    arguments_end: usize,
    on_gpu: bool,
}

#[derive(Clone, Copy)]
enum Kind {
    Array,
    Scalar,
    Bool,
    Integer,
    Float,
}

impl Description {
    #[inline(always)]
    pub(super) fn new(queue: Option<&Queue>, determinism: Determinism) -> Description {
        let (class, words) = (SmallVec::new(), SmallVec::new());
        let mut description = Description { class, words, arguments_end: 0, on_gpu: queue.is_some() };
        description.class.push(queue.map_or(0, |queue| std::ptr::from_ref(queue.info()).addr() as u64));
        description.class.push(determinism as u64);
        description
    }

    #[inline]
    fn add(&mut self, kind: Kind, [a, b, c]: [u8; 3], word: u64) {
        self.class.push(u32::from_le_bytes([kind as u8, a, b, c]).into());
        self.words.push(word);
    }

    pub(super) fn add_array(&mut self, Memory { address, dtype, layout, .. }: &Memory) {
        // An array with no memory is refused, so it must not pass for an aligned one.
        let unit = if self.on_gpu { Prepared::ALIGNMENT } else { dtype.size() as u64 };
        let alignment = if *address == 0 { u8::MAX } else { (address & (unit - 1)) as u8 };
        self.add(Kind::Array, [*dtype as u8, layout.rank() as u8, alignment], *address);
        for (size, stride) in layout.axes() {
            self.class.push(size as u64);
            self.class.push(stride.cast_unsigned());
        }
    }

    pub(super) fn add_scalar(&mut self, dtype: DType, bits: &u64) {
        // The CPU reads it where it lies, as an array.
        let word = if self.on_gpu { *bits } else { std::ptr::from_ref(bits).expose_provenance() as u64 };
        self.add(Kind::Scalar, [dtype as u8, 0, 0], word);
    }

    pub(super) fn add_number(&mut self, number: Number) {
        // An integer's sign and length say which types it fits.
        let integer = |is_negative: bool, magnitude: u64| [is_negative.into(), magnitude.leading_zeros() as u8, 0];
        let (kind, details) = match number {
            Number::Bool(_) => (Kind::Bool, [0; 3]),
            Number::Float(_) => (Kind::Float, [0; 3]),
            Number::Int(value) => (Kind::Integer, integer(value < 0, value.max(!value).cast_unsigned())),
            Number::Large(value) => (Kind::Integer, integer(false, value)),
        };
        self.add(kind, details, number.bits());
    }

    pub(super) fn end_arguments(&mut self) {
        self.arguments_end = self.class.len();
    }

    /// The class of the arguments, and that of the outputs.
    fn classes(&self) -> (&[u64], &[u64]) {
        self.class.split_at(self.arguments_end)
    }
}

pub(super) struct Repeat {
    outputs: Box<[u64]>,
    pub prepared: Prepared,
}

impl Repeat {
    /// Whether it can run this call, whose arguments it was found by.
    pub(super) fn suits(&self, call: &Description) -> bool {
        *self.outputs == *call.classes().1 && self.prepared.is_separate(&call.words)
    }
}

/// By the class of their arguments, which is known before the results are allocated.
#[derive(Default)]
pub(super) struct Repeats(Mutex<HashMap<Box<[u64]>, Arc<Repeat>>>);

impl Repeats {
    pub(super) fn find(&self, call: &Description) -> Option<Arc<Repeat>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get(call.classes().0).cloned()
    }

    pub(super) fn add(&self, call: &Description, prepared: Prepared) {
        let ((arguments, outputs), mut known) = (call.classes(), self.0.lock().unwrap_or_else(PoisonError::into_inner));
        if known.len() >= CALLS {
            known.clear();
        }
        known.insert(arguments.into(), Arc::new(Repeat { outputs: outputs.into(), prepared }));
    }
}
