//! What fused calls on the CPU allocate.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::num::NonZeroUsize;

use ulpine::{Device, Expr, Fused, with_threads};

thread_local! {
    /// The bytes that this thread has asked for.
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every request goes to the system's allocator unchanged, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: the caller's promise is the same one.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the system's allocator gave this block.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const SIDE: usize = 2048;
/// Too few for a freed array to be kept and reused, which would go uncounted.
const INPUT_BYTES: usize = SIDE * SIDE * size_of::<f32>();
const _: () = assert!(INPUT_BYTES < ulpine::device::REUSED_BYTES);

/// All that a first call on a plain and a transposed array allocates, with its result and its scratch.
fn allocated_by(formula: fn([Expr; 2]) -> Expr) -> usize {
    // A new thread has kept no scratch, and has no helper whose allocations would be missed.
    let call = move || {
        let (x, fused) = (Device::cpu().zeros::<f32>(&[SIDE, SIDE]).unwrap(), Fused::new(formula).unwrap());
        let before = ALLOCATED.get();
        with_threads(NonZeroUsize::MIN, || fused.run(&[(&x).into(), (&x.t()).into()])).unwrap();
        ALLOCATED.get() - before
    };
    std::thread::spawn(call).join().unwrap()
}

#[test]
fn a_chain_allocates_its_result_and_no_other_large_array() {
    let formulas: [fn([Expr; 2]) -> Expr; 4] = [
        |[a, b]| (&a * &b + &b).tanh() * (-a).exp() + b,
        |[a, b]| (a + b).layer_norm(-1, 1e-5),
        |[a, b]| (a * b).softmax(0),
        |[a, b]| (a * b).cumsum(1),
    ];
    // Each pass has a few megabytes of scratch, however large the input is.
    for (number, bytes) in formulas.map(allocated_by).into_iter().enumerate() {
        assert!((INPUT_BYTES..INPUT_BYTES * 3 / 2).contains(&bytes), "formula {number} allocated {bytes} bytes");
    }
}
