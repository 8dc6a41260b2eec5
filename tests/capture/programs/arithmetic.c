/* A third of a second of work that never enters the kernel. */
static volatile double result = 1;

__attribute__((noipa)) static void multiply(long rounds)
{
    double x = result;
    while (rounds--) x = x * 0.9991 + 0.001;
    result = x;
}

int main(void) { multiply(200000000); }
