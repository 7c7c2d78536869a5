// Moves checked data, and dereferences nil while each write is under way.
package main

// #include <stdlib.h>
// #include "traffic.h"
import "C"

import (
	"bytes"
	"fmt"
	"log"
	"math/rand"
	"runtime"
	"unsafe"
)

const size, rounds = 1 << 20, 50

var nowhere *int

func dereference() (recovered bool) {
	defer func() { _, recovered = recover().(runtime.Error) }()
	*nowhere = 1
	return
}

func main() {
	from, to := C.malloc(size), C.malloc(size)
	source, target := unsafe.Slice((*byte)(from), size), unsafe.Slice((*byte)(to), size)
	random := rand.New(rand.NewSource(1))
	recovered := 0

	C.traffic_open(from, to, size)
	for round := 0; round < rounds; round++ {
		results := make(chan bool)
		random.Read(source)
		C.traffic_start()
		go func() { results <- dereference() }()
		C.traffic_finish()
		if <-results {
			recovered++
		}
		if !bytes.Equal(source, target) {
			log.Fatalf("round %d: wrong data", round)
		}
		runtime.GC()
	}
	fmt.Printf("%d verified, %d recovered, lost memory survived: %t\n", rounds, recovered,
		C.traffic_survives_lost_memory())
}
