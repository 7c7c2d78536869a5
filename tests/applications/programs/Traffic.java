import java.nio.ByteBuffer;
import java.util.Random;

/** Moves checked data, and dereferences null while each write is under way. */
public class Traffic {
    static final int SIZE = 1 << 20, ROUNDS = 50;

    static native void open(ByteBuffer source, ByteBuffer target);
    static native void start();
    static native void finish();
    static native boolean survivesLostMemory();

    static int length(int[] array) {
        return array.length;
    }

    public static void main(String[] arguments) {
        ByteBuffer source = ByteBuffer.allocateDirect(SIZE), target = ByteBuffer.allocateDirect(SIZE);
        Random random = new Random(1);
        byte[] data = new byte[SIZE];
        int recovered = 0;

        System.load(arguments[0]);
        open(source, target);
        for (int round = 0; round < ROUNDS; round++) {
            random.nextBytes(data);
            source.put(0, data);
            start();
            // HotSpot leaves this check to the processor, and turns SIGSEGV into the exception.
            try {
                length(null);
            } catch (NullPointerException expected) {
                recovered++;
            }
            finish();
            if (!source.equals(target))
                throw new AssertionError("round " + round + ": wrong data");
        }
        System.out.printf("%d verified, %d recovered, lost memory survived: %b%n", ROUNDS, recovered,
                          survivesLostMemory());
    }
}
